/* A script of verbs calls, wrong ones included. It prints one line for each outcome and nothing
 * that a kernel may choose freely (numbers, keys, handles), so two kernels can be compared. */
#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <infiniband/verbs.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define EACH(index, array) for (size_t index = 0; index < COUNT(array); index++)
#define FIELD(record, name) printf(" " #name "=%lld", (long long)(record).name)

/* Evaluates a call that makes an object, and ends the line with its outcome. */
#define MADE(call) (errno = 0, made(call))
/* The same for a call that returns 0, an errno value, or -1 with errno set. */
#define DONE(call) (errno = 0, done(call))
/* For what the script cannot go on without. */
#define NEED(value) need((value) != 0, #value)

extern struct ibv_context *context;
extern struct ibv_device_attr limits;
extern struct ibv_pd *pd;
extern struct ibv_cq *cq;

void *made(void *object);
int done(int result);
void need(int holds, const char *what);
void print_event(void);

void query_device(void);
void register_memory(void);
void create_cqs(void);
void create_srqs(void);
void create_address_handles(void);
void create_qps(void);
void modify_qps(void);
void join_groups(void);
void share_xrc(void);
void fail_requests(void);
void write_commands(void);
