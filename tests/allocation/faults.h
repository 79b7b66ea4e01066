/* Stands between the library and what it asks of the system: memory, streams, mappings and threads. */
#pragma once

#include <stdbool.h>

/* Fails the nth request from now, counting from 1 over all threads. */
void fail_request(long n);
/* Ends that, and tells whether the request was reached. */
bool stop_failing(void);

/* Blocks, mappings, threads and file descriptors that have not been given back. */
long count_held(void);
