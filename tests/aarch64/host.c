// Runs ONNX graphs for `emulator.py`, which starts it under QEMU and sends it requests. It lives for many of them,
// since ONNX Runtime is slow to start there. Each request gets one line back: an error's message, or nothing.
//
//   open THREADS \n MODEL \n LIBRARY \n
//   run INPUTS OUTPUTS BYTES \n, then for each tensor: NAME ELEMENT OFFSET BYTES RANK SIZE... \n, then the BYTES.
//
// A run that succeeds sends the bytes back after its line. Tensors at one offset are one buffer.

#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// ONNX Runtime's wheel has no header, so these are indices in its OrtApi table, which only ever grows.
enum {
  GET_ERROR_MESSAGE = 2, CREATE_ENV = 3, CREATE_SESSION = 7, RUN = 9, CREATE_OPTIONS = 10, SET_OPTIMIZATION = 23,
  SET_THREADS = 24, REGISTER_LIBRARY = 29, CREATE_TENSOR = 49, CREATE_MEMORY_INFO = 69, RELEASE_SESSION = 95,
  RELEASE_VALUE = 96, RELEASE_OPTIONS = 100, ADD_CONFIG_ENTRY = 130,
};
enum { API_VERSION = 17, LOG_FATAL = 4, MOST_AXES = 8, LONGEST = 4096 };

typedef void *(*Function)();
static Function *api;
static void *env, *session, *memory_info;

static void *open_session(void) {
  char model[LONGEST], library[LONGEST];
  int threads;
  void *options, *handle;
  if (scanf("%d %4095[^\n] %4095[^\n]", &threads, model, library) != 3) abort();
  api[RELEASE_SESSION](session);
  session = NULL;
  void *status = api[CREATE_OPTIONS](&options)
      ?: api[SET_THREADS](options, threads)
      ?: api[SET_OPTIMIZATION](options, 0)
      ?: api[ADD_CONFIG_ENTRY](options, "session.intra_op.allow_spinning", "0")
      ?: api[REGISTER_LIBRARY](options, library, &handle)
      ?: api[CREATE_SESSION](env, model, options, &session);
  api[RELEASE_OPTIONS](options);
  return status;
}

static void reply(void *status) {
  for (const char *text = status ? api[GET_ERROR_MESSAGE](status) : ""; *text; text++)
    putchar(*text == '\n' ? ' ' : *text);
  putchar('\n');
}

static void run(void) {
  size_t inputs, outputs, total;
  if (scanf("%zu %zu %zu", &inputs, &outputs, &total) != 3) abort();
  char *memory = aligned_alloc(64, total), *names[inputs + outputs];
  void *values[inputs + outputs];
  for (size_t i = 0; i < inputs + outputs; i++) {
    size_t offset, bytes, rank;
    int64_t shape[MOST_AXES];
    int element;
    if (scanf("%ms %d %zu %zu %zu", &names[i], &element, &offset, &bytes, &rank) != 5 || rank > MOST_AXES) abort();
    for (size_t axis = 0; axis < rank; axis++)
      if (scanf("%ld", &shape[axis]) != 1) abort();
    if (api[CREATE_TENSOR](memory_info, memory + offset, bytes, shape, rank, element, &values[i])) abort();
  }
  if (getchar() != '\n' || fread(memory, 1, total, stdin) != total) abort();
  void *status = api[RUN](session, NULL, names, values, inputs, names + inputs, outputs, values + inputs);
  reply(status);
  if (!status) fwrite(memory, 1, total, stdout);
  for (size_t i = 0; i < inputs + outputs; i++) {
    api[RELEASE_VALUE](values[i]);
    free(names[i]);
  }
  free(memory);
}

int main(int argc, char **argv) {
  void *runtime = dlopen(argv[1], RTLD_NOW);
  if (!runtime) return fprintf(stderr, "%s\n", dlerror()), 1;
  Function *base = ((Function)dlsym(runtime, "OrtGetApiBase"))();
  api = base[0](API_VERSION);
  if (api[CREATE_ENV](LOG_FATAL, "host", &env) || api[CREATE_MEMORY_INFO](0, 0, &memory_info)) abort();
  for (char request[8]; scanf("%7s", request) == 1; fflush(stdout)) {
    if (strcmp(request, "open") == 0) reply(open_session());
    else run();
  }
}
