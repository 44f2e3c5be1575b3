"""A short description of each rule and its usual remedy, for reports that list their rules."""

from typing import NamedTuple


class Rule(NamedTuple):
    fault: str
    effect: str
    remedy: str


DESCRIPTIONS = {
    "use-before-wait": Rule(
        "A collective's output is read before its wait.",
        "The reader gets the old values, the new ones or a mixture, depending on timing.",
        "Wait for the collective on the thread or stream that reads, before the read.",
    ),
    "write-in-flight": Rule(
        "A collective's input or output is written while it runs.",
        "The collective sends, or ends with, values that depend on timing.",
        "Wait for the collective before the write, or give it a buffer of its own.",
    ),
    "free-in-flight": Rule(
        "A collective's storage is released while it runs.",
        "The collective then uses memory that belongs to something else, or the process crashes.",
        "Wait for the collective before its storage is resized or replaced.",
    ),
    "stream-race": Rule(
        "Two CUDA streams, or a stream and the host, access the same bytes in no fixed order.",
        "At least one of them writes, so the result depends on timing.",
        "Order the accesses with wait_stream, an event or a synchronization. Call record_stream "
        "on a tensor that is freed while another stream uses it.",
    ),
    "never-waited": Rule(
        "Nothing waits for a collective or a message.",
        "Its errors are lost, and it may be cut off while a peer still needs it.",
        "Keep every handle and call its wait(), or pass a functional output to wait_tensor.",
    ),
    "crosses-capture": Rule(
        "A collective's launch and wait are on different sides of a CUDA graph capture.",
        "CUDA fails the capture, and the other ranks often hang.",
        "Put the launch and its wait in one capture, with no graph break between them.",
    ),
    "escapes-capture": Rule(
        "A kernel runs outside the capture of the CUDA graph that reads its output.",
        "The kernel runs only once, so every replay reads the same old values.",
        "Launch it on the current stream, or on a stream that is forked from the capturing one.",
    ),
    "rank-mismatch": Rule(
        "The ranks of a group launch collectives that do not match.",
        "They differ in operation, order, shape, dtype, reduction, root or FSDP module, which "
        "gives wrong numbers, a hang or an abort.",
        "Launch the same collectives with the same arguments, in the same order, on every rank.",
    ),
    "deadlock": Rule(
        "A rank is blocked on a peer that will never come.",
        "The peer has ended, or is itself blocked in a cycle that leads back.",
        "Take the same branches on every rank, and visit groups and peers in the same order.",
    ),
    "strided-buffer": Rule(
        "A collective treats a strided view as contiguous memory.",
        "It sends or overwrites the neighbouring elements, with no error.",
        "Pass tensor.contiguous(), and copy the result back into the view.",
    ),
    "stale-graph": Rule(
        "A CUDA graph's memory or host values have changed since its capture.",
        "A replay goes on with the old addresses and values, with no error.",
        "Update the captured tensors in place, or capture the graph again.",
    ),
    "overlapping-buffers": Rule(
        "A collective's outputs overlap each other or its input.",
        "What ends up in the shared bytes depends on the backend and on timing.",
        "Give each output a tensor of its own.",
    ),
    "lost-result": Rule(
        "A collective's result goes to a temporary copy that nothing reads.",
        "The program goes on with the original tensor, which still has this rank's own values.",
        "Use the copy from there on, or write it back with copy_ after the wait.",
    ),
    "lost-write": Rule(
        "A write to a slice of a DTensor lands in a gathered copy.",
        "The DTensor keeps its old values, with no error.",
        "Write to this rank's part of to_local(), or copy_ a whole new tensor into the DTensor.",
    ),
    "hidden-write": Rule(
        "A collective writes an argument that its custom op declares read-only.",
        "The compiler may reorder the op, drop it, or reuse the argument's memory.",
        "Declare the write in mutates_args, or launch on a clone.",
    ),
    "replica-drift": Rule(
        "Replicas of a parameter began equal and differ after an optimizer step.",
        "Each rank then trains a different model.",
        "Reduce the gradient over these ranks, and use the same clipping and learning rate on all.",
    ),
    "unordered-launch": Rule(
        "Two threads launch collectives on one group in no fixed order.",
        "Ranks pair their launches by count, so the threads may be paired crosswise.",
        "Give each thread a group of its own, or make one thread wait for the other.",
    ),
    "reduce-leftover": Rule(
        "A buffer of Gloo's reduce is read on a rank that is not the root.",
        "Gloo leaves partial results there.",
        "Reduce a clone, or use all_reduce to get the result on every rank.",
    ),
}
