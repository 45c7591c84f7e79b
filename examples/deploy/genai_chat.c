// A chat in the terminal, with a bundle that was built with --genai. Each line of input is a user's turn.
//
//   cc genai_chat.c -o genai_chat -L$GENAI -Wl,-rpath,$GENAI -lonnxruntime-genai
//   ./genai_chat build/smol
//
// GENAI is the folder of libonnxruntime-genai.so. GenAI loads ONNX Runtime from the file that ORT_LIB_PATH names.

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// These are declared in ort_genai_c.h, which GenAI's Python packages leave out.
typedef struct OgaResult OgaResult;
typedef struct OgaModel OgaModel;
typedef struct OgaTokenizer OgaTokenizer;
typedef struct OgaTokenizerStream OgaTokenizerStream;
typedef struct OgaSequences OgaSequences;
typedef struct OgaGeneratorParams OgaGeneratorParams;
typedef struct OgaGenerator OgaGenerator;
const char *OgaResultGetError(const OgaResult *);
OgaResult *OgaCreateModel(const char *, OgaModel **);
OgaResult *OgaCreateTokenizer(const OgaModel *, OgaTokenizer **);
OgaResult *OgaCreateTokenizerStream(const OgaTokenizer *, OgaTokenizerStream **);
OgaResult *OgaCreateSequences(OgaSequences **);
OgaResult *OgaCreateGeneratorParams(const OgaModel *, OgaGeneratorParams **);
OgaResult *OgaCreateGenerator(const OgaModel *, const OgaGeneratorParams *, OgaGenerator **);
OgaResult *OgaTokenizerApplyChatTemplate(const OgaTokenizer *, const char *, const char *, const char *, bool,
                                         const char **);
OgaResult *OgaTokenizerEncode(const OgaTokenizer *, const char *, OgaSequences *);
OgaResult *OgaTokenizerStreamDecode(OgaTokenizerStream *, int32_t, const char **);
OgaResult *OgaGenerator_RewindTo(OgaGenerator *, size_t);
OgaResult *OgaGenerator_AppendTokenSequences(OgaGenerator *, const OgaSequences *);
OgaResult *OgaGenerator_GenerateNextToken(OgaGenerator *);
OgaResult *OgaGenerator_GetNextTokens(const OgaGenerator *, const int32_t **, size_t *);
bool OgaGenerator_IsDone(OgaGenerator *);
void OgaDestroyString(const char *);
void OgaDestroySequences(OgaSequences *);
void OgaDestroyTokenizerStream(OgaTokenizerStream *);
void OgaDestroyTokenizer(OgaTokenizer *);
void OgaDestroyGeneratorParams(OgaGeneratorParams *);
void OgaDestroyGenerator(OgaGenerator *);
void OgaDestroyModel(OgaModel *);
void OgaShutdown(void);

static void check(OgaResult *failure) {
    if (failure) fprintf(stderr, "error: %s\n", OgaResultGetError(failure)), exit(1);
}

// Add text to a JSON string that is being written.
static void escape(FILE *json, const char *text) {
    for (; *text; text++) {
        bool plain = (unsigned char)*text >= ' ' && *text != '"' && *text != '\\';
        fprintf(json, plain ? "%c" : "\\u%04x", *text);
    }
}

// Print the answer to a JSON list of messages, and add it to `json`.
static void answer(OgaGenerator *generator, const OgaTokenizer *tokenizer, const char *messages, FILE *json) {
    const char *prompt, *piece;
    OgaSequences *ids;
    OgaTokenizerStream *stream;
    check(OgaTokenizerApplyChatTemplate(tokenizer, NULL, messages, NULL, true, &prompt));
    check(OgaCreateSequences(&ids));
    check(OgaTokenizerEncode(tokenizer, prompt, ids));
    check(OgaCreateTokenizerStream(tokenizer, &stream));
    check(OgaGenerator_RewindTo(generator, 0));  // a template may write earlier turns anew, without their reasoning
    check(OgaGenerator_AppendTokenSequences(generator, ids));
    do {
        const int32_t *tokens;
        size_t count;
        check(OgaGenerator_GenerateNextToken(generator));
        check(OgaGenerator_GetNextTokens(generator, &tokens, &count));
        check(OgaTokenizerStreamDecode(stream, tokens[0], &piece));  // a stop token is special, and gives no text
        fputs(piece, stdout), fflush(stdout);
        escape(json, piece);
    } while (!OgaGenerator_IsDone(generator));
    putchar('\n');
    OgaDestroyTokenizerStream(stream), OgaDestroySequences(ids), OgaDestroyString(prompt);
}

int main(int argc, char **argv) {
    if (argc != 2) return fprintf(stderr, "usage: %s BUNDLE\n", argv[0]), 2;
    OgaModel *model;
    OgaTokenizer *tokenizer;
    OgaGeneratorParams *params;
    OgaGenerator *generator;
    check(OgaCreateModel(argv[1], &model));
    check(OgaCreateTokenizer(model, &tokenizer));
    check(OgaCreateGeneratorParams(model, &params));
    check(OgaCreateGenerator(model, params, &generator));

    char *line = NULL, *messages;
    size_t room, size;
    FILE *json = open_memstream(&messages, &size);
    fputc('[', json);
    for (ssize_t length; (length = getline(&line, &room, stdin)) > 0;) {
        while (length && (line[length - 1] == '\n' || line[length - 1] == '\r')) line[--length] = 0;
        if (!length) continue;
        fputs("{\"role\": \"user\", \"content\": \"", json), escape(json, line), fputs("\"}]", json), fflush(json);
        char *so_far = strdup(messages);
        fseek(json, -1, SEEK_CUR);  // the list goes on
        fputs(", {\"role\": \"assistant\", \"content\": \"", json);
        answer(generator, tokenizer, so_far, json);
        fputs("\"}, ", json);
        free(so_far);
    }
    fclose(json), free(messages), free(line);
    OgaDestroyGenerator(generator), OgaDestroyGeneratorParams(params);
    OgaDestroyTokenizer(tokenizer), OgaDestroyModel(model), OgaShutdown();
}
