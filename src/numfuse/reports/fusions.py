"""Why a kernel is not fused with those that read its results, and why a copy is made."""

from __future__ import annotations

from numfuse.frontend.boundary import fetchers
from numfuse.loops.ir.program import Kernel, Origin, Product, nests_of
from numfuse.loops.ir.reasons import StoreReason
from numfuse.reports.inventory import Entry, Inventory, Kind
from numfuse.reports.subject import Subject
from numfuse.reports.trips import identity
from numfuse.reports.wording import clipped, in_bytes

_WHOLE = {
    Kind.ROUTINE: "a library routine works on whole arrays",
    Kind.HOST_CALL: "a host call runs in Python, on whole arrays",
    Kind.COLLECTIVE: "a collective exchanges whole arrays",
    Kind.SCALAR_LOOP: "a loop over single elements is no part of any kernel",
    Kind.SCALARS: "scalar code runs between kernels",
}


def _origins(entry: Entry, reader: Entry | None = None) -> list[Origin]:
    """Of its stores, or of those that another entry reads."""
    stores = [store for nest in nests_of(entry.step) for store in nest.stores] if entry.step else []
    read = [store for store in stores if reader and store.place.slot in reader.work.reads]
    return [store.origin for store in read or stores if store.origin]


def why_apart(writer: Entry, reader: Entry) -> str:
    if reason := _WHOLE.get(reader.kind) or _WHOLE.get(writer.kind):
        return reason
    if reader.kind is Kind.PRODUCT:
        assert isinstance(reader.step, Product)
        if writer.work.writes.keys() & {reader.step.left.slot, reader.step.right.slot}:
            return "a matrix product reads its operands from memory"
    if identity(writer.path) != identity(reader.path):
        return "a loop or a branch begins or ends between them"
    if Kind.PRODUCT in (writer.kind, reader.kind):
        return "a matrix product takes in only one elementwise step, straight after it"
    assert isinstance(writer.step, Kernel) and isinstance(reader.step, Kernel)
    if writer.step.origin or reader.step.origin:
        return "a loop that becomes a kernel is a kernel of its own"
    nodes = {origin.node for origin in _origins(reader)}
    refusals = (reason.value for node, reason in writer.step.refusals if node in nodes)
    apart = next(refusals, "another step has to run between them")
    stored = next((origin.reason.value for origin in _origins(writer, reader)[::-1]), "")
    return f"{apart} (its result is stored because {stored})" if stored else apart


def readers(inventory: Inventory) -> dict[Entry, list[Entry]]:
    found: dict[Entry, list[Entry]] = {entry: [] for entry in inventory.entries}
    for entry in inventory.entries:
        for source in entry.sources:
            found[source].append(entry)
    return found


def separations(entry: Entry, following: list[Entry]) -> list[str]:
    """A sentence for each reason why its readers are not part of it."""
    reasons: dict[str, list[str]] = {}
    for reader in following:
        reasons.setdefault(why_apart(entry, reader), []).append(reader.name)
    return [f"not fused with {clipped(', '.join(who), 40)}: {why}" for why, who in reasons.items()]


def copied_inputs(subject: Subject) -> list[str]:
    """A sentence for each input that Python turns into a dense array on every call."""
    program, found = subject.program, []
    for at, value in enumerate(program.graph.parameters if subject.items else ()):
        fetch, name = program.fetchers[at], program.names.get(program.positions.get(value, -1))
        if isinstance(fetch, fetchers.Stored) or not value.ndim:
            continue
        array = fetch(subject.items)
        if not array.flags.owndata:  # It is the memory in which several arguments overlap.
            continue
        size = in_bytes(array.nbytes)
        if not isinstance(fetch, fetchers.Copied):
            found.append(f"A list of {len(array):,} numbers becomes an array on each call")
        else:
            back = ", and back," if at in program.graph.writes.values() else ""
            why = "its elements are strided, unaligned or byte-swapped"
            what = f"`{name}`" if name else "The memory in which arguments overlap"
            found.append(f"{what} ({size}) is copied{back} on each call, because {why}")
    return found


def why_copied(entry: Entry) -> str:
    reasons = dict.fromkeys(origin.reason for origin in _origins(entry))
    if not reasons:
        return "the kernel that reads it is faster with the array in another order"
    if reasons.keys() == {StoreReason.RESULT}:
        return StoreReason.OWN_MEMORY.value
    return "; ".join(reason.value for reason in reasons)
