/* Elements pass through long double, which holds every 64-bit integer exactly, and are rounded once. */
#include "reduction.h"

#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define NATIVE_TYPES(X)                                                                                         \
    X(ncclInt8, int8_t) X(ncclUint8, uint8_t) X(ncclInt32, int32_t) X(ncclUint32, uint32_t) X(ncclInt64, int64_t) \
    X(ncclUint64, uint64_t) X(ncclFloat32, float) X(ncclFloat64, double)

union float_bits {
    float value;
    uint32_t bits;
};

static float from_bfloat16(uint16_t bits) { return (union float_bits){.bits = (uint32_t)bits << 16}.value; }

/* Rounds to the nearest, and ties to even. */
static uint16_t to_bfloat16(float value) {
    uint32_t bits = (union float_bits){.value = value}.bits;
    return isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

size_t element_bytes(ncclDataType_t type) {
    switch (type) {
#define SIZE(name, native) case name: return sizeof(native);
        NATIVE_TYPES(SIZE)
        case ncclFloat16:
        case ncclBfloat16: return 2;
        default: return 1;
    }
}

long double load_element(const void *array, size_t index, ncclDataType_t type) {
    switch (type) {
#define LOAD(name, native) case name: return ((const native *)array)[index];
        NATIVE_TYPES(LOAD)
        case ncclBfloat16: return from_bfloat16(((const uint16_t *)array)[index]);
        default: fprintf(stderr, "null GPU: cannot reduce NCCL's type %d\n", type); abort();
    }
}

static void store_element(void *array, size_t index, ncclDataType_t type, long double value) {
    switch (type) {
#define STORE(name, native) case name: ((native *)array)[index] = value; break;
        NATIVE_TYPES(STORE)
        default: ((uint16_t *)array)[index] = to_bfloat16(value);
    }
}

static long double combine(long double left, long double right, ncclRedOp_t operation) {
    switch (operation) {
        case ncclProd: return left * right;
        case ncclMax: return left > right ? left : right;
        case ncclMin: return left < right ? left : right;
        default: return left + right;
    }
}

void scale(void *array, size_t count, ncclDataType_t type, long double factor) {
    for (size_t i = 0; i < count; i++) store_element(array, i, type, load_element(array, i, type) * factor);
}

/* The parts lie one after another. */
void reduce(void *result, const void *parts, int part_count, size_t count, ncclDataType_t type, ncclRedOp_t operation) {
    for (size_t i = 0; i < count; i++) {
        long double total = load_element(parts, i, type);
        for (int part = 1; part < part_count; part++)
            total = combine(total, load_element(parts, part * count + i, type), operation);
        store_element(result, i, type, operation == ncclAvg ? total / part_count : total);
    }
}
