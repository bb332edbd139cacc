"""Carries steps from collector processes to the process that owns a buffer.

The owner makes one unnamed socket pair for a buffer, its entrance, and every writer has the outer
end. At its first message, a collector makes a pipe of its own and hands one end in through the
entrance. Only those two processes ever hold that pipe, so each sees at once when the other has
gone, and half a message from a killed collector harms nobody else's.
"""
