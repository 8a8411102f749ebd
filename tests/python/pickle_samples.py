"""Subclasses that pickles name. Stored pickles need this module and these names to stay."""

import devferry as dv


class TaggedBuffer(dv.Buffer):
    """Its constructor differs from the base's, so loading must not call it."""

    def __init__(self, tag, nbytes, **placement):
        super().__init__(nbytes, **placement)
        self.tag = tag


class LabelledArray(dv.Array):
    def __init__(self, label, shape, dtype, **options):
        super().__init__(shape, dtype, **options)
        self.label = label


class SlottedArray(dv.Array):
    __slots__ = ("unit",)
