/* far_server LISTEN SERVER: relays between two Unix sockets, and passes on what the server sends 1 ms late.
 *
 * Each direction of each connection has its own thread, so no connection waits for another. The whole delay is on the
 * replies, because one timer for a round trip costs less CPU than two.
 */
#define _GNU_SOURCE
#include <err.h>
#include <poll.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

enum { DELAY_NS = 1000000, BUFFER = 65536 };

struct link { int client, server; };
struct piece { struct piece *next; int64_t due; size_t size; char bytes[]; };

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

static void *allocate(size_t size) {
    void *memory = malloc(size);
    if (!memory) err(1, "malloc");
    return memory;
}

static int send_all(int to, const char *bytes, size_t size) {
    for (ssize_t sent; size; bytes += sent, size -= sent)
        if ((sent = send(to, bytes, size, MSG_NOSIGNAL)) < 0) return 0;
    return 1;
}

static void *pass_requests(void *argument) {
    struct link *link = argument;
    char buffer[BUFFER];
    ssize_t size;
    while ((size = read(link->client, buffer, BUFFER)) > 0 && send_all(link->server, buffer, size)) {}
    shutdown(link->server, SHUT_WR);
    return NULL;
}

/* Reading goes on while pieces wait, so a reply in several pieces is late by 1 ms in all, as on a real network. */
static void pass_replies(struct link *link) {
    char buffer[BUFFER];
    struct piece *first = NULL, *last = NULL;
    struct pollfd server = {.fd = link->server, .events = POLLIN};
    while (first || server.fd >= 0) {
        struct timespec wait = {.tv_nsec = first ? first->due - now() : 0};
        if (first && wait.tv_nsec <= 0) {
            struct piece *piece = first;
            first = piece->next;
            if (!send_all(link->client, piece->bytes, piece->size)) server.fd = -1;
            free(piece);
        } else if (ppoll(&server, 1, first ? &wait : NULL, NULL) > 0) {
            ssize_t size = read(server.fd, buffer, BUFFER);
            if (size <= 0) {
                server.fd = -1;
                continue;
            }
            struct piece *piece = allocate(sizeof *piece + size);
            *piece = (struct piece){.due = now() + DELAY_NS, .size = size};
            memcpy(piece->bytes, buffer, size);
            *(first ? &last->next : &first) = piece;
            last = piece;
        }
    }
}

static void *relay(void *argument) {
    struct link *link = argument;
    pthread_t requests;
    if (pthread_create(&requests, NULL, pass_requests, link)) errx(1, "cannot start a thread");
    pass_replies(link);
    shutdown(link->client, SHUT_RDWR);
    shutdown(link->server, SHUT_RDWR);
    pthread_join(requests, NULL);
    close(link->client);
    close(link->server);
    free(link);
    return NULL;
}

static struct sockaddr_un address(const char *path) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (strlen(path) >= sizeof address.sun_path) errx(1, "too long for a socket: %s", path);
    strcpy(address.sun_path, path);
    return address;
}

int main(int count, char **arguments) {
    if (count != 3) errx(2, "usage: far_server LISTEN SERVER");
    struct sockaddr_un own = address(arguments[1]), server = address(arguments[2]);
    prctl(PR_SET_TIMERSLACK, 1); /* The default would add up to 50 microseconds. */
    int listener = socket(AF_UNIX, SOCK_STREAM, 0);
    if (bind(listener, (struct sockaddr *)&own, sizeof own) || listen(listener, SOMAXCONN)) err(1, "%s", own.sun_path);
    puts("listening");
    fflush(stdout);
    for (;;) {
        struct link *link = allocate(sizeof *link);
        if ((link->client = accept(listener, NULL, NULL)) < 0) err(1, "accept");
        link->server = socket(AF_UNIX, SOCK_STREAM, 0);
        if (connect(link->server, (struct sockaddr *)&server, sizeof server)) err(1, "%s", server.sun_path);
        pthread_t thread;
        if (pthread_create(&thread, NULL, relay, link)) errx(1, "cannot start a thread");
        pthread_detach(thread);
    }
}
