"""Usage: redis_data.py KEY_COUNT VALUE_SIZE_BYTES

Prints SET commands with random values, for `redis-cli --pipe`.
"""

import os
import sys

KEY_COUNT, VALUE_SIZE_BYTES = map(int, sys.argv[1:])
for key in range(KEY_COUNT):
    command = b"*3\r\n$3\r\nSET\r\n$8\r\n%08d\r\n$%d\r\n%s\r\n"
    sys.stdout.buffer.write(command % (key, VALUE_SIZE_BYTES, os.urandom(VALUE_SIZE_BYTES)))
