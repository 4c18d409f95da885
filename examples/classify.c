/* Reads images of 28 x 28 bytes from standard input, and prints the digit in each.
 * export_mnist.py makes digits.h and digits.o, and shows how to build this. */
#include <stdio.h>

#include "digits.h"

enum { PIXELS = 28 * 28 };

int main(void) {
    static char workspace[DIGITS_WORKSPACE_BYTES];
    uint8_t image[PIXELS];
    size_t count;
    while ((count = fread(image, 1, PIXELS, stdin)) == PIXELS) {
        int64_t digit;
        float probability;
        int status = digits(image, &digit, &probability, workspace);
        if (status) {
            fprintf(stderr, "%s\n", digits_error(status));
            return 1;
        }
        printf("%d %.3f\n", (int)digit, probability);
    }
    if (count) fprintf(stderr, "the last image has only %zu of its %d bytes\n", count, PIXELS);
    return count != 0;
}
