"""The Jinja templates of an exported policy's C header and source. `p` and `P` are the prefix of its names."""

HEADER = """\
{% macro struct(fields) %}
{% for field in fields %}
    {{ field.type }} {{ field.name }}{% for size in field.shape %}[{{ size }}]{% endfor %};
    {{- " /* %s */" % field.remark if field.remark }}
{% endfor %}
{% endmacro %}
{{ comment }}

#ifndef MUSTER_{{ P }}_H
#define MUSTER_{{ P }}_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* An estimate of the stack that {{ p }}_step needs, without libm's. gcc -fstack-usage tells it for your target. */
#define {{ P }}_STACK_BYTES {{ stack_bytes }}UL

/* A raw observation, as the env gives it. */
typedef struct {
{{ struct(inputs) }}} {{ p }}_input;

/* An action that is ready for the env. */
typedef struct {
{{ struct(outputs) }}} {{ p }}_output;

/* All that the policy remembers. Give each env one of its own. It may be copied, and its fields are private. */
typedef struct {
{{ struct(memory) }}{% if samples %}
    uint32_t random;
{% elif not memory %}
    char nothing;
{% endif %}
} {{ p }}_memory;

typedef enum {
    {{ P }}_OK = 0,
    {{ P }}_BAD_READING = 1, /* NaN, infinite or too large, or a discrete value outside its space */
    {{ P }}_NO_LEGAL_ACTION = 2 /* the action mask allows nothing */
} {{ p }}_status;

/* Start an episode. Call it before the first step too.
{%- if samples %} Actions are sampled, so give each episode a new seed.{% endif %} */
void {{ p }}_reset({{ p }}_memory *memory{% if samples %}, uint32_t seed{% endif %});

/* Choose an action, and advance the memory. Unless it returns {{ P }}_OK, *memory and *output are as they were.
 * It is reentrant: it writes to nothing else but its stack. */
{{ p }}_status {{ p }}_step({{ p }}_memory *memory, const {{ p }}_input *input, {{ p }}_output *output);

#ifdef __cplusplus
}
#endif

#endif
"""

SOURCE = """\
{{ comment }}

#include "{{ header }}"

#include <float.h>
#include <math.h>

#if (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__) || defined(_M_FP_FAST)
#error "Fast maths removes the check for NaN. Compile this file without it, or add -fno-finite-math-only."
#endif
{% if has_float64 %}
#if DBL_MANT_DIG < 53
#error "This policy needs a double of 64 bits."
#endif
{% endif %}

{{ graph.source }}
{% if graph.noises %}
/* A number between 0 and 1, and never either: a counter through MurmurHash3's finalizer. */
static float draw_uniform(uint32_t *counter) {
    uint32_t bits = *counter += UINT32_C(0x9e3779b9);
    bits = (bits ^ (bits >> 16)) * UINT32_C(0x85ebca6b);
    bits = (bits ^ (bits >> 13)) * UINT32_C(0xc2b2ae35);
    return ((float)((bits ^ (bits >> 16)) >> 9) + 0.5f) / 8388608.0f;
}

{% endif %}
{% if graph.noises | selectattr("is_normal") | list %}
/* A standard normal number, by the Box-Muller transform. */
static float draw_normal(uint32_t *counter) {
    const float radius = sqrtf(-2.0f * logf(draw_uniform(counter)));
    return radius * cosf(6.2831853f * draw_uniform(counter));
}

{% endif %}
void {{ p }}_reset({{ p }}_memory *memory{% if samples %}, uint32_t seed{% endif %}) {
    *memory = ({{ p }}_memory){0};
{% if samples %}
    memory->random = seed;
{% endif %}
}

{{ p }}_status {{ p }}_step({{ p }}_memory *memory, const {{ p }}_input *input, {{ p }}_output *output) {
{% for field, low, high in ranges %}
    for (int32_t i = 0; i < {{ field.size }}; ++i) {
        const {{ field.type }} reading = ((const {{ field.type }} *)&input->{{ field.name }})[i];
{% if low | length == 1 %}
        if (!(reading >= {{ low[0] }} && reading <= {{ high[0] }})) {
{% else %}
        static const {{ field.type }} low[] = { {{- low | join(", ") -}} }, high[] = { {{- high | join(", ") -}} };
        if (reading < low[i] || reading > high[i]) {
{% endif %}
            return {{ P }}_BAD_READING;
        }
    }
{% endfor %}
{% for start, end in mask_spans %}
    for (int32_t i = {{ start }}; !input->action_mask[i]; ++i) {
        if (i == {{ end - 1 }}) {
            return {{ P }}_NO_LEGAL_ACTION;
        }
    }
{% endfor %}
    {{ p }}_memory next = *memory;
{% for field, noise in noises %}
    {{ field.type }} {{ field.name }}[{{ noise.size }}];
    for (int32_t i = 0; i < {{ noise.size }}; ++i) {
        const float draw = draw_{{ "normal" if noise.is_normal else "uniform" }}(&next.random);
        {{ field.name }}[i] = {{ noise.offset }}f + {{ noise.scale }}f * draw;
    }
{% endfor %}
    (void)input;
    {{ function }}(
        {{ arguments | join(",\\n        ") }});
    *memory = next;
    return {{ P }}_OK;
}
"""
