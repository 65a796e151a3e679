/* Resolves a name, connects to it, and prints what the server says first. */
#include <netdb.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

int main(int argc, char **argv) {
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *found;
    char banner[256];
    if (argc != 3 || getaddrinfo(argv[1], argv[2], &hints, &found)) return 2;
    int server = socket(found->ai_family, SOCK_STREAM, 0);
    if (connect(server, found->ai_addr, found->ai_addrlen)) return 3;
    ssize_t size = read(server, banner, sizeof banner);
    if (size <= 0) return 4;
    fwrite(banner, 1, size, stdout);
    return 0;
}
