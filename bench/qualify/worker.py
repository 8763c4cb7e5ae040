"""A process for the timings, so that a peer which crashes, hangs or breaks CUDA's context costs one row."""

import multiprocessing


class Failure(Exception):
    """A call raised, hung or ended its process."""


def _serve(pipe):
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((function(*arguments), None))
        except Exception as error:
            pipe.send((None, " ".join(f"{type(error).__name__}: {error}".split())))


class Worker:
    """It is kept from call to call, and replaced after any that fails."""

    def __init__(self, patience=300):
        self._patience, self._process = patience, None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop()

    def call(self, function, *arguments):
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs,))
            self._process.start()
            theirs.close()
        try:
            self._pipe.send((function, arguments))
            is_done = self._pipe.poll(self._patience)
            result, problem = self._pipe.recv() if is_done else (None, f"no answer in {self._patience} s")
        except (EOFError, ConnectionError):
            self._process.join(10)
            problem = f"the process ended with {self._process.exitcode}"
        if problem:
            self._stop()
            raise Failure(problem)
        return result

    def _stop(self):
        if self._process:
            self._process.kill()
            self._process.join()
        self._process = None
