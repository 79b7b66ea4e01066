cli_sources = files(
  'arguments.c',
  'bench.c',
  'bench_output.c',
  'console.c',
  'doctor.c',
  'flags.c',
  'help.c',
  'info.c',
  'interrupt.c',
  'main.c',
  'prompt.c',
  'report.c',
  'run.c',
  'runner.c',
  'score.c',
  'tokenize.c',
)

# Static, so that the executable needs glibc alone.
cli_deps = [dependency('jansson', static: true)]
