api_sources = files(
  'api/errors.c',
  'api/fields.c',
  'api/job.c',
  'api/openai/chat_completions.c',
  'api/openai/chat_prompt.c',
  'api/openai/choice.c',
  'api/openai/completions.c',
  'api/openai/embeddings.c',
  'api/openai/endpoints.c',
  'api/openai/envelope.c',
  'api/openai/parameters.c',
  'api/openai/prompts.c',
  'api/reply.c',
  'api/schema.c',
  'api/template.c',
  'api/text.c',
  'api/tool_call.c',
)

cli_sources = files(
  'args/arguments.c',
  'args/flags.c',
  'args/help.c',
  'commands/batch/batch.c',
  'commands/batch/digest.c',
  'commands/batch/earlier.c',
  'commands/batch/input.c',
  'commands/batch/lines.c',
  'commands/batch/output.c',
  'commands/batch/progress.c',
  'commands/bench.c',
  'commands/bench_output.c',
  'commands/chat/chat.c',
  'commands/chat/conversation.c',
  'commands/chat/editor.c',
  'commands/chat/messages.c',
  'commands/doctor.c',
  'commands/generator.c',
  'commands/info.c',
  'commands/run.c',
  'commands/score.c',
  'commands/tokenize.c',
  'common/console.c',
  'common/files.c',
  'common/interrupt.c',
  'common/prompt.c',
  'common/prompt_cache.c',
  'common/report.c',
  'common/runner.c',
  'common/service.c',
  'common/text_file.c',
  'main.c',
  'serve/connections.c',
  'serve/listener.c',
  'serve/queue.c',
  'serve/requests.c',
  'serve/responses.c',
  'serve/serve.c',
  'serve/worker.c',
)

# Static, so that the executable needs glibc alone.
libevent = [
  dependency('libevent', version: '>=2.1.12', static: true),
  dependency('libevent_pthreads', static: true),
  dependency('libmd', static: true), # for arc4random, which it finds in libedit's libbsd
]
jansson = dependency('jansson', static: true)
libedit = dependency('libedit', static: true)
api = static_library('api', api_sources,
  include_directories: [root, public_headers],
  dependencies: jansson)
cli_deps = [declare_dependency(link_with: api, dependencies: jansson)]
