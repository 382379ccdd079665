"""Several sources as one list of rows, each read by its own columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from xxhash import xxh3_128_hexdigest

from lockstep.rl.data.image_cells import ImageOptions
from lockstep.rl.data.layout import PROMPT_KEYS
from lockstep.rl.data.rows import Rows, check_rows, header_names
from lockstep.rl.data.sources import key_for, open_source, template_for
from lockstep.rl.data.tables import Source
from lockstep.rl.samples import Row


@dataclass(frozen=True, eq=False, repr=False)
class Mixture:
    """The rows of all its parts, one after another. A mixture of one part has that part's name and digest."""

    parts: tuple[Rows, ...]

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __iter__(self) -> Iterator[Row]:
        return chain.from_iterable(self.parts)

    def __getitem__(self, index: int) -> Row:
        for part in self.parts:
            if index < len(part):
                return part[index]
            index -= len(part)
        raise IndexError(index)

    @property
    def spec(self) -> str:
        return " and ".join(part.spec for part in self.parts)

    @property
    def name(self) -> str:
        return "+".join(part.name for part in self.parts)

    @property
    def digest(self) -> str:
        """A hash of the parts in their order, which decides the order of the prompts."""
        digests = [part.digest for part in self.parts]
        return digests[0] if len(digests) == 1 else xxh3_128_hexdigest(repr(digests).encode())

    def one_of_each_shape(self) -> list[Row]:
        return [row for part in self.parts for row in part.one_of_each_shape()]


def read_mixture(
    sources: Sequence[Source],
    prompt_key: str | None = None,
    label_key: str | None = None,
    split: str = "train",
    prompt_template: str | None = None,
    images: ImageOptions | None = None,
) -> Mixture:
    """Read and check every row of each source. A key or a template applies to the sources that have its columns."""
    names = header_names(prompt_key, prompt_template)
    if len(sources) > 1:
        names += PROMPT_KEYS
    opened = [open_source(source, split, names) for source in sources]
    parts = [
        check_rows(
            source,
            prompt_key=key_for(source, opened, prompt_key),
            label_key=key_for(source, opened, label_key),
            prompt_template=template_for(source, opened, prompt_template),
            images=images,
        )
        for source in opened
    ]
    column_names = tuple(dict.fromkeys(name for part in parts for name in part.column_names))
    return Mixture(tuple(replace(part, column_names=column_names) for part in parts))
