// Classifies the images of an uncompressed IDX file, with the model that export_mnist.py wrote. For each it prints the
// digit and then the ten logits.
//
//   c++ -I exported examples/classify_digits.cpp exported/mnist.o -o classify_digits
//   ./classify_digits exported/mnist.weights exported/images.idx

#include <algorithm>
#include <array>
#include <cstdio>
#include <fstream>
#include <memory>

#include "mnist.h"

namespace {

int fail(const char *subject, const char *reason) {
    std::fprintf(stderr, "error: %s: %s\n", subject, reason);
    return 1;
}

// IDX files have the most significant byte first.
uint32_t read_number(std::istream &file) {
    uint32_t number = 0;
    for (int i = 0; i < 4; ++i) number = number << 8 | static_cast<uint8_t>(file.get());
    return number;
}

}  // namespace

int main(int count, char **arguments) {
    if (count != 3) return fail("usage", "classify_digits WEIGHTS IMAGES");
    const char *weights = arguments[1], *images = arguments[2];

    mnist_handle *loaded;
    if (int code = mnist_load(weights, &loaded)) return fail(weights, mnist_message(code));
    std::unique_ptr<mnist_handle, decltype(&mnist_free)> model(loaded, mnist_free);

    std::ifstream file(images, std::ios::binary);
    if (!file) return fail(images, "it cannot be opened");
    uint32_t kind = read_number(file), total = read_number(file), rows = read_number(file), columns = read_number(file);
    if (kind != 0x803 || rows != MNIST_IN_PIXELS_DIM1 || columns != MNIST_IN_PIXELS_DIM2)
        return fail(images, "it is not an IDX file of 28 x 28 images");

    std::array<uint8_t, MNIST_IN_PIXELS_SIZE> pixels;
    std::array<float, MNIST_OUT_SIZE> logits;
    for (uint32_t i = 0; i < total; ++i) {
        if (!file.read(reinterpret_cast<char *>(pixels.data()), pixels.size())) return fail(images, "it is truncated");
        if (int code = mnist_run(model.get(), pixels.data(), logits.data())) return fail("run", mnist_message(code));
        std::printf("%td", std::max_element(logits.begin(), logits.end()) - logits.begin());
        for (float logit : logits) std::printf(" %.9g", logit);
        std::printf("\n");
    }
    return 0;
}
