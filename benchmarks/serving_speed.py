"""Latency and throughput over HTTP with binary tensors, with every answer checked.

    python -m benchmarks.serving_speed --latency FOLDER... --throughput FOLDER --device cuda --precision fp16

A folder holds a model and `io.npz`, which has inputs as `in/NAME` and TensorFlow's answers as `out/NAME`.

--latency     One server holds all these models. One client sends to each, from the first request after ready.
--throughput  Many clients send to one model. Then the server's engine is run alone, on batches as large as the
              server's could be, from as many threads.

Other options go to `graphkiln serve`. It needs no TensorFlow.
"""

import argparse
import multiprocessing
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

import graphkiln
from benchmarks.serving_models import check_answers, read_samples, stage_means, statistics, stock_repository
from graphkiln.serve.datatypes import DATATYPES
from tests.serve.launch import Client, Server, binary_request


@contextmanager
def serving(folders, max_batch_size, cache, options, passed_on):
    with tempfile.TemporaryDirectory() as repository:
        stock_repository(Path(repository), folders, max_batch_size)
        flags = [f"--device={options.device}", f"--precision={options.precision}", f"--cache-dir={cache}", *passed_on]
        started = time.perf_counter()
        with Server("--model-repository", repository, *flags, patience=900) as server:
            print(f"Ready after {time.perf_counter() - started:.1f} s, with {' '.join(passed_on) or 'no other flags'}.")
            try:
                yield server
            except Exception:
                print(server.log)
                raise


def plain_client(address, model, inputs):
    client, request = Client(address), binary_request(inputs)
    return client.connection, lambda: client.send(model, *request)


def stock_client(address, model, inputs):
    import tritonclient.http as triton

    client = triton.InferenceServerClient(address)
    tensors = [
        triton.InferInput(name, a.shape, DATATYPES[a.dtype]).set_data_from_numpy(a) for name, a in inputs.items()
    ]

    def infer():
        result = client.infer(model, tensors)
        return {entry["name"]: result.as_numpy(entry["name"]) for entry in result.get_response()["outputs"]}

    return client, infer


def repeat(call, seconds):
    """The milliseconds that each call took, and what it gave."""
    times, results, deadline = [], [], time.perf_counter() + seconds
    while (started := time.perf_counter()) < deadline:
        results.append(call())
        times.append((time.perf_counter() - started) * 1000)
    return times, results


def latency(cache, options, passed_on):
    socket.getaddrinfo("127.0.0.1", 0)  # Python's first look-up imports a codec, which is no time of the server's.
    connect = stock_client if options.tritonclient else plain_client
    samples = {folder.name: read_samples(folder, options.batch) for folder in options.latency}
    with serving(options.latency, options.batch, cache, options, passed_on) as server:
        for name, (inputs, wanted) in samples.items():
            connection, infer = connect(server.http, name, inputs)
            with closing(connection):
                times, replies = repeat(infer, options.seconds)
            error = max(check_answers(reply, wanted, options.precision) for reply in replies)
            first, (median, p99) = times[0], np.percentile(times, [50, 99])
            print(f"{name} {shapes(inputs)}: {len(times):,} requests, largest error {error:.1e}")
            print(f"  first {first:.2f} ms ({first / median:.2f} of the median), median {median:.2f} ms,", end=" ")
            print(f"p99 {p99:.2f} ms, slowest {max(times):.2f} ms")
            print(f"  mean ms in the server: {stage_means(server, name)}")


def one_of_many(address, folder, options, start):
    """A client, in a process of its own: its latencies and its largest error."""
    inputs, wanted = read_samples(folder, options.rows)
    connection, infer = plain_client(address, folder.name, inputs)
    with closing(connection):
        time.sleep(max(start - time.time(), 0))
        times, replies = repeat(infer, options.seconds)
    return times, time.time(), max(check_answers(reply, wanted, options.precision) for reply in replies)


def throughput(cache, options, passed_on):
    folder, largest = options.throughput, options.rows * options.join
    served = {}
    for workers in options.workers:
        flags = [*passed_on, f"--workers={workers}"]
        with (
            serving([folder], largest, cache, options, flags) as server,
            multiprocessing.get_context("fork").Pool(options.clients) as pool,
        ):
            start = time.time() + 1
            jobs = [(server.http, folder, options, start)] * options.clients
            times, ends, errors = zip(*pool.starmap(one_of_many, jobs, chunksize=1), strict=True)
            times, counts = np.concatenate(times), statistics(server, folder.name)
            served[workers] = len(times) / (max(ends) - start)
            median, p99 = np.percentile(times, [50, 99])
            print(f"{folder.name} {shapes(read_samples(folder, options.rows)[0])}, {options.clients} clients:", end=" ")
            print(f"{served[workers]:,.1f} requests/s, largest error {max(errors):.1e}")
            print(f"  median {median:.2f} ms, p99 {p99:.2f} ms,", end=" ")
            print(f"{counts['inference_count'] / counts['execution_count']:.1f} rows a run")
            print(f"  mean ms in the server: {stage_means(server, folder.name)}")
    [built] = cache.glob("*.engine")
    own = own_rate(graphkiln.load(built, device=options.device), read_samples(folder, largest)[0], options.seconds)
    print(f"The engine alone, on {largest} rows at a time: the work of {own * options.join:,.1f} requests/s")
    for workers, rate in served.items():
        print(f"  the server with {workers} workers reaches {rate / (own * options.join):.0%} of that")


def own_rate(engine, inputs, seconds):
    """Runs a second: the better of one thread and of two, which is how many the server has."""
    engine.run(inputs)
    rates = []
    for count in (1, 2):
        with ThreadPoolExecutor(count) as threads:
            timed = [threads.submit(repeat, lambda: engine.run(inputs), seconds / 2) for _ in range(count)]
        rates.append(sum(1000 / np.mean(each.result()[0]) for each in timed))
    return max(rates)


def shapes(inputs):
    return ", ".join(str(list(array.shape)) for array in inputs.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--latency", nargs="+", type=Path, metavar="FOLDER")
    parser.add_argument("--batch", type=int, default=2, help="the rows of a request, for latency")
    parser.add_argument("--tritonclient", action="store_true", help="time with tritonclient, and not http.client")
    parser.add_argument("--throughput", type=Path, metavar="FOLDER")
    parser.add_argument("--rows", type=int, default=16, help="the rows of a request, for throughput")
    parser.add_argument("--join", type=int, default=1, help="how many such requests the server may run as one")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 4], help="each is tried, for throughput")
    parser.add_argument("--seconds", type=float, default=5, help="for each measurement")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    options, passed_on = parser.parse_known_args()
    for measure, wanted in ((latency, options.latency), (throughput, options.throughput)):
        if wanted:
            with tempfile.TemporaryDirectory() as cache:
                measure(Path(cache), options, passed_on)


if __name__ == "__main__":
    main()
