/* What start.c offers a program. */
#pragma once

#include <stddef.h>

#define CHECK(condition) ((condition) ? (void)0 : finish(__LINE__))

void write_text(const char *text, size_t length);
void print(const char *text);
void print_number(const char *before, long value);
/* Ends the emulator, with 0 or the line of the check that failed. */
_Noreturn void finish(int line);
