import io
import pickle
import zipfile
from contextlib import suppress

from gpubp.io.read import read_data, read_inputs
from gpubp.preprocessing.preprocessor import Preprocessor


def write_file(directory, content, name="data.csv"):
    path = directory / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def save_to_bytes(save, *args, **kwargs):
    """Return the bytes that `save(file, *args, **kwargs)` writes."""
    buffer = io.BytesIO()
    save(buffer, *args, **kwargs)
    return buffer.getvalue()


def make_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def fit_preprocessor(X, **options):
    return Preprocessor.fit(read_inputs(X), **options)


def transform_to_dict(preprocessor, X):
    """Return the input matrix as a dict from input name to list."""
    matrix = preprocessor.transform(read_inputs(X, preprocessor))
    return dict(zip(preprocessor.input_names, matrix.T.tolist(), strict=True))


def read_and_transform(path, **options):
    """Return a file's transformed inputs by name, and its labels."""
    data = read_data(path, **options)
    inputs = transform_to_dict(options.get("encoding") or fit_preprocessor(data.X), data.X)
    return inputs, None if data.y is None else data.y.tolist()


def fit_on_ranks(shards, **options):
    """Return each rank's preprocessor, simulating MPI's allgather with pickle."""
    messages = []

    def send_statistics(statistics):
        messages.append(pickle.dumps(statistics))
        return []

    def receive_statistics(_):
        return list(map(pickle.loads, messages))

    for shard in shards:
        with suppress(ValueError):  # the first pass only collects the statistics
            fit_preprocessor(shard, gather=send_statistics, **options)
    assert len(messages) == len(shards)
    return [fit_preprocessor(shard, gather=receive_statistics, **options) for shard in shards]
