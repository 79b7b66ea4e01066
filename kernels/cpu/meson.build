sources += files(
  'attention.c',
  'checks.c',
  'delta_net.c',
  'device.c',
  'matrix.c',
  'memory.c',
  'pool.c',
  'queue.c',
  'rope.c',
  'sample.c',
  'sum_rows.c',
  'vectors.c',
)
