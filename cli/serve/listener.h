/* The socket of --host and --port. */
#pragma once

#include "cli/common/settings.h"

#include <netdb.h>

struct listener {
    int fd;
    char url[NI_MAXHOST + NI_MAXSERV + sizeof "http://[]:"];
    bool is_loopback;
};

enum outcome listener_open(struct listener *listener, const struct settings *settings);
