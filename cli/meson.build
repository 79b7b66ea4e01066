openai_sources = files(
  'openai/call.c',
  'openai/chat.c',
  'openai/choice.c',
  'openai/completions.c',
  'openai/conversation.c',
  'openai/embeddings.c',
  'openai/errors.c',
  'openai/fields.c',
  'openai/generation.c',
  'openai/prompts.c',
  'openai/reply.c',
  'openai/schema.c',
  'openai/text.c',
  'openai/tool_call.c',
)

cli_sources = files(
  'arguments.c',
  'batch/batch.c',
  'batch/digest.c',
  'batch/earlier.c',
  'batch/input.c',
  'batch/lines.c',
  'batch/output.c',
  'batch/progress.c',
  'batch/state_path.c',
  'bench.c',
  'bench_output.c',
  'chat/chat.c',
  'chat/conversation.c',
  'chat/editor.c',
  'chat/message_file.c',
  'chat/messages.c',
  'chat_template.c',
  'console.c',
  'doctor.c',
  'files.c',
  'flags.c',
  'generation.c',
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
  'serve/connections.c',
  'serve/listener.c',
  'serve/queue.c',
  'serve/responses.c',
  'serve/routes.c',
  'serve/serve.c',
  'serve/worker.c',
  'service.c',
  'text_file.c',
  'tokenize.c',
)

# Static, so that the executable needs glibc alone.
libevent = [
  dependency('libevent', version: '>=2.1.12', static: true),
  dependency('libevent_pthreads', static: true),
  dependency('libmd', static: true), # for arc4random, which it finds in libedit's libbsd
]
jansson = dependency('jansson', static: true)
libedit = dependency('libedit', static: true)
openai = static_library('openai', openai_sources,
  include_directories: [root, public_headers],
  dependencies: jansson)
cli_deps = [declare_dependency(link_with: openai, dependencies: jansson)]
