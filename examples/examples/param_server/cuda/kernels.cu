// The network's gradient, in five passes; kernels.rs lists them with their numbers of threads.
//
// They are written to be read: a thread computes one number, and shares nothing. That also makes them
// plain C, as which the tests run them on the CPU, with their own KERNEL and THREAD.

#ifndef KERNEL
#define KERNEL extern "C" __global__ void
#define THREAD ((int)(blockIdx.x * blockDim.x + threadIdx.x))
#endif

#define CLASSES 10
#define INPUT(image, i) ((pixels[(image) * inputs + (i)] - 73.0f) / 255.0f)

// Every pass takes the same arguments. The arrays have a row for each image, except the first and last.
#define PASS(name)                                                                               \
    KERNEL name(const float *weights, const unsigned char *pixels, const unsigned char *labels,  \
                float *activations, float *scores, float *hidden_errors, float *losses,          \
                float *gradient, int images, int inputs, int hidden)

// Where the tensors start among the parameters. The hidden layer's weights are first.
#define HIDDEN_BIAS (hidden * inputs)
#define OUTPUT_WEIGHTS (HIDDEN_BIAS + hidden)
#define OUTPUT_BIAS (OUTPUT_WEIGHTS + CLASSES * hidden)

PASS(hidden_layer) {
    int image = THREAD / hidden, unit = THREAD % hidden;
    if (image >= images) return;
    float sum = 0.0f;
    for (int i = 0; i < inputs; i++) sum += weights[unit * inputs + i] * INPUT(image, i);
    activations[THREAD] = fmaxf(sum + weights[HIDDEN_BIAS + unit], 0.0f);
}

PASS(output_layer) {
    int image = THREAD / CLASSES, label = THREAD % CLASSES;
    if (image >= images) return;
    float sum = weights[OUTPUT_BIAS + label];
    for (int i = 0; i < hidden; i++)
        sum += weights[OUTPUT_WEIGHTS + label * hidden + i] * activations[image * hidden + i];
    scores[THREAD] = sum;
}

// Replaces each score with the loss's slope in it.
PASS(cross_entropy) {
    if (THREAD >= images) return;
    float *row = scores + THREAD * CLASSES;
    float largest = row[0], total = 0.0f;
    for (int i = 1; i < CLASSES; i++) largest = fmaxf(largest, row[i]);
    for (int i = 0; i < CLASSES; i++) total += expf(row[i] - largest);
    losses[THREAD] = logf(total) - (row[labels[THREAD]] - largest);
    for (int i = 0; i < CLASSES; i++) row[i] = expf(row[i] - largest) / total - (i == labels[THREAD]);
}

PASS(back_to_hidden) {
    int image = THREAD / hidden, unit = THREAD % hidden;
    if (image >= images) return;
    float sum = 0.0f;
    for (int i = 0; i < CLASSES; i++)
        sum += scores[image * CLASSES + i] * weights[OUTPUT_WEIGHTS + i * hidden + unit];
    hidden_errors[THREAD] = activations[THREAD] > 0.0f ? sum : 0.0f;
}

PASS(sum_over_images) {
    float sum = 0.0f;
    if (THREAD < HIDDEN_BIAS) {
        int unit = THREAD / inputs, input = THREAD % inputs;
        for (int i = 0; i < images; i++) sum += hidden_errors[i * hidden + unit] * INPUT(i, input);
    } else if (THREAD < OUTPUT_WEIGHTS) {
        for (int i = 0; i < images; i++) sum += hidden_errors[i * hidden + (THREAD - HIDDEN_BIAS)];
    } else if (THREAD < OUTPUT_BIAS) {
        int label = (THREAD - OUTPUT_WEIGHTS) / hidden, unit = (THREAD - OUTPUT_WEIGHTS) % hidden;
        for (int i = 0; i < images; i++) sum += scores[i * CLASSES + label] * activations[i * hidden + unit];
    } else if (THREAD < OUTPUT_BIAS + CLASSES) {
        for (int i = 0; i < images; i++) sum += scores[i * CLASSES + (THREAD - OUTPUT_BIAS)];
    } else {
        return;
    }
    gradient[THREAD] = sum;
}
