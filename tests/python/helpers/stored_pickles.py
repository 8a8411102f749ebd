"""Reading the pickles that `write_pickle_fixtures.store` wrote."""

import pickle

NAMES = ["protocol-2", "protocol-3", "protocol-4", "protocol-5", "out-of-band"]


def read(path):
    loaded = pickle.loads(path.read_bytes())
    if path.stem == "out-of-band":
        header, frames = loaded
        return pickle.loads(header, buffers=frames)
    return loaded
