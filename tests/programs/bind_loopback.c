/* Preloaded into programs that listen on every interface, so that a test's ports stay private. */
#define _GNU_SOURCE
#include <netinet/in.h>
#include <dlfcn.h>

int bind(int fd, __CONST_SOCKADDR_ARG given, socklen_t length)
{
	int (*next)(int, const void *, socklen_t) = dlsym(RTLD_NEXT, "bind");
	int family = given.__sockaddr__->sa_family;

	if (family == AF_INET && given.__sockaddr_in__->sin_addr.s_addr == INADDR_ANY) {
		struct sockaddr_in address = *given.__sockaddr_in__;

		address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
		return next(fd, &address, sizeof address);
	}
	if (family == AF_INET6 && IN6_IS_ADDR_UNSPECIFIED(&given.__sockaddr_in6__->sin6_addr)) {
		struct sockaddr_in6 address = *given.__sockaddr_in6__;

		address.sin6_addr = in6addr_loopback;
		return next(fd, &address, sizeof address);
	}
	return next(fd, given.__sockaddr__, length);
}
