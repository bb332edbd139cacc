"""Carries steps from collector processes to the process that owns a buffer.

The owner makes one unnamed socket pair for a buffer, its entrance, and every writer has the outer
end. At its first call, a collector makes a queue in unnamed shared memory and a pipe, and hands
them in through the entrance. Steps cross only in the queue. The pipe wakes the other side, and as
just those two processes hold it, each sees at once when the other has gone.
"""
