openai_sources = files(
  'openai/call.c',
  'openai/choice.c',
  'openai/completions.c',
  'openai/embeddings.c',
  'openai/errors.c',
  'openai/fields.c',
  'openai/prompts.c',
  'openai/text.c',
)

cli_sources = openai_sources + files(
  'arguments.c',
  'batch/batch.c',
  'batch/input.c',
  'batch/lines.c',
  'batch/output.c',
  'batch/progress.c',
  'bench.c',
  'bench_output.c',
  'console.c',
  'doctor.c',
  'files.c',
  'flags.c',
  'help.c',
  'info.c',
  'interrupt.c',
  'main.c',
  'prompt.c',
  'prompt_cache.c',
  'report.c',
  'run.c',
  'runner.c',
  'score.c',
  'tokenize.c',
)

# Static, so that the executable needs glibc alone.
cli_deps = [dependency('jansson', static: true)]
