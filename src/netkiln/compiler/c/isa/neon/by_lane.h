/* Products on 64-bit Arm, which multiplies a vector of weights by one lane of a vector of inputs. */
#ifndef NK_BY_LANE_H
#define NK_BY_LANE_H

/* A vector of one constant, loaded anew for each use. A multiply-add overwrites its addend, and a copy from a register
 * would take the place of another multiply-add, while the load units stand idle. */
#define NK_FRESH(type, ...) \
    __extension__({ static const type constant = {__VA_ARGS__}; *(const volatile type *)&constant; })
#define NK_ADDEND(value) NK_FRESH(float32x4_t, value, value, value, value)

/* NK_ADD_LANE adds `weights` times a lane of `values` to `sum`. NK_LOAD_LANE gives `values` whose first lane is `one`.
 * gcc keeps volatile statements in their order. Left to itself it spills, and loads each value into every lane. */
#ifdef __clang__
#define NK_ADD_LANE(intrinsic, form, registers, sum, weights, values, lane) sum = intrinsic(sum, weights, values, lane)
#define NK_LOAD_LANE(registers, values, one) values = (__typeof__(values)){one, one, one, one}
#else
#define NK_ADD_LANE(intrinsic, form, registers, sum, weights, values, lane) \
    __asm__ volatile("fmla " form "[" #lane "]" : "+w"(sum) : "w"(weights), registers(values))
#define NK_LOAD_LANE(registers, values, one) \
    __asm__("" : "=" registers(values) : "0"(*(const volatile __typeof__(one) *)&(one)))
#endif

/* The body of an arithmetic's `steps`, for a `count` up to 4. x[r] has each row's values, and `load` is vector i of
 * the weights. Each is fetched a step before its use, for the cores that run in order. */
#define NK_STEPS_BY_LANE(type, add_lane, load) \
    type w[NK_MAX_VECTORS]; \
    NK_UNROLL for (int i = 0; i < vectors; i++) w[i] = load; \
    NK_STEP_BY_LANE(0, add_lane, load) NK_STEP_BY_LANE(1, add_lane, load) \
    NK_STEP_BY_LANE(2, add_lane, load) NK_STEP_BY_LANE(3, add_lane, load)

#define NK_STEP_BY_LANE(lane, add_lane, load) \
    NK_UNROLL for (int v = 0, i = (lane + 1) * vectors; v < vectors * (lane < count); v++, i++) { \
        NK_UNROLL for (int r = 0; r < rows; r++) add_lane(sums[r][v], w[v], x[r], lane); \
        if (lane + 1 < count) w[v] = load; \
    }

#define NK_ADD_FLOAT_LANE(...) NK_ADD_LANE(vfmaq_laneq_f32, "%0.4s, %1.4s, %2.s", "w", __VA_ARGS__)

#endif
