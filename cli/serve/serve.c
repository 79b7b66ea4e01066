/* voltaic serve: the event loop gets a thread of its own, while this one loads the model and then works. */
#include "cli/commands/commands.h"
#include "cli/common/service.h"
#include "cli/serve/server.h"

#include <event2/thread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

enum { OTHER_FILES = 256 }; /* for the model, the cards' driver and libevent */

struct program {
    struct server server;
    struct listener listener;
    struct prompt_cache cache;
    struct event *updates, *drain, *terminate, *interrupt;
};

/* ---- The event loop ---- */

static void on_update(evutil_socket_t fd, short what, void *user)
{
    (void)fd, (void)what;
    struct program *program = user;
    deliver_updates(&program->server);
}

static void on_drain(evutil_socket_t fd, short what, void *user)
{
    (void)fd, (void)what;
    struct program *program = user;
    event_del(program->terminate); /* a second SIGTERM kills */
    drain_connections(&program->server);
}

static void on_interrupt(evutil_socket_t fd, short what, void *user)
{
    (void)fd, (void)what;
    struct program *program = user;
    event_del(program->interrupt);
    raise(SIGINT); /* for the handler that every command has */
    event_base_loopexit(program->server.base, NULL);
}

static void *run_loop(void *user)
{
    struct server *server = user;
    event_base_loop(server->base, EVLOOP_NO_EXIT_ON_EMPTY);
    server->socket = NULL; /* evhttp frees it before the connections */
    evhttp_free(server->http);
    server->http = NULL;
    queue_close(&server->queue);
    return NULL;
}

/* Takes the listener's socket. Close it even after a failure. */
static enum outcome loop_open(struct program *program)
{
    struct server *server = &program->server;
    server->base = evthread_use_pthreads() ? NULL : event_base_new();
    if (server->base) {
        program->updates = event_new(server->base, -1, 0, on_update, program);
        program->drain = event_new(server->base, -1, 0, on_drain, program);
        program->terminate = evsignal_new(server->base, SIGTERM, on_drain, program);
        program->interrupt = evsignal_new(server->base, SIGINT, on_interrupt, program);
        server->http = evhttp_new(server->base);
    }
    queue_init(&server->queue, program->updates);
    if (server->http && program->updates && program->drain && program->terminate && program->interrupt)
        server->socket = evhttp_accept_socket_with_handle(server->http, program->listener.fd);
    if (!server->socket) {
        close(program->listener.fd);
        return complain(FAILED, "cannot set up the event loop");
    }
    evhttp_set_bevcb(server->http, accept_connection, server);
    evhttp_set_gencb(server->http, handle_request, server);
    evhttp_set_allowed_methods(server->http, EVHTTP_REQ_GET | EVHTTP_REQ_HEAD | EVHTTP_REQ_POST |
                                                 EVHTTP_REQ_PUT | EVHTTP_REQ_PATCH | EVHTTP_REQ_DELETE |
                                                 EVHTTP_REQ_OPTIONS);
    evhttp_set_max_headers_size(server->http, MAX_HEADER_KIB << 10);
    evhttp_set_max_body_size(server->http, MAX_BODY_MIB << 20);
    /* A client that is still sending would get a reset, and not the error. */
    evhttp_set_flags(server->http, EVHTTP_SERVER_LINGERING_CLOSE);
    return SUCCEEDED;
}

static void loop_close(struct program *program)
{
    struct server *server = &program->server;
    deliver_updates(server); /* frees the tickets that were withdrawn last */
    queue_destroy(&server->queue);
    if (server->http)
        evhttp_free(server->http);
    struct event *events[] = {program->updates, program->drain, program->terminate, program->interrupt};
    for (int i = 0; i < 4; i++)
        if (events[i])
            event_free(events[i]);
    if (server->base)
        event_base_free(server->base);
    libevent_global_shutdown();
}

/* ---- The command ---- */

static enum outcome load_and_work(struct program *program, struct runner *runner, voltaic_model *model)
{
    struct server *server = &program->server;
    enum outcome outcome = service_load(server->service, runner, server->settings, model, &program->cache);
    if (outcome)
        return outcome;
    /* Until here there is nothing to drain, and SIGTERM kills. */
    if (event_add(program->terminate, NULL) || event_add(program->interrupt, NULL))
        return complain(FAILED, "cannot catch signals");
    if (was_interrupted())
        return INTERRUPTED;
    server->is_ready = true;
    say("ready");
    return work(&server->queue, server->service, program->drain);
}

static enum outcome run_threads(struct program *program, voltaic_model *model)
{
    pthread_t loop;
    int status = pthread_create(&loop, NULL, run_loop, &program->server);
    if (status)
        return complain(FAILED, "cannot start a thread: %s", strerror(status));
    say("listening on %s", program->listener.url);
    if (!program->listener.is_loopback && !program->server.api_key)
        say("warning: without --api-key, anyone who can reach this address can use the model");

    struct runner runner;
    enum outcome outcome = load_and_work(program, &runner, model);
    event_base_loopexit(program->server.base, NULL);
    pthread_join(loop, NULL);
    return runner_close(&runner, outcome);
}

/* A listener that runs out of descriptors spins, and answers no one. */
static enum outcome allow_connections(int32_t n_connections)
{
    rlim_t n_files = (rlim_t)n_connections + SPARE_CONNECTIONS + OTHER_FILES;
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) || limit.rlim_cur >= n_files)
        return SUCCEEDED;
    limit.rlim_cur = n_files;
    if (!setrlimit(RLIMIT_NOFILE, &limit))
        return SUCCEEDED;
    return complain(FAILED, "%d connections need %ju open files; raise ulimit -n, or lower --max-connections",
                    n_connections, (uintmax_t)n_files);
}

enum outcome command_serve(const struct settings *settings, voltaic_model *model,
                           const voltaic_model_info *facts)
{
    const char *key = settings->serve.api_key ? settings->serve.api_key : getenv("VOLTAIC_API_KEY");
    if (key && !*key)
        return complain(MISUSED, "the key of --api-key or VOLTAIC_API_KEY is empty");

    struct service service;
    struct program program = {
        .server = {.settings = settings, .service = &service, .api_key = key, .started = time(NULL)}};
    enum outcome outcome = service_open(&service, settings, model, facts);
    service.on_chunk = queue_post_chunk;
    if (!outcome)
        outcome = prompt_cache_check(&program.cache, settings, model, false);
    if (!outcome)
        outcome = allow_connections(settings->serve.max_connections);
    if (!outcome)
        outcome = listener_open(&program.listener, settings);
    if (!outcome) {
        outcome = loop_open(&program);
        if (!outcome)
            outcome = run_threads(&program, model);
        loop_close(&program);
    }
    chat_template_close(&service.template);
    return outcome;
}
