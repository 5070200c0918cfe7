// What the kernels of an Experts op share. A pair is a row and one of its choices: row * used + rank, where
// rank 0 has the largest logit. Everything between the choice and the sum has a row of scratch for each pair.

typedef struct {
    ulong chosen;   // each pair's expert
    ulong weights;  // each pair's
    ulong wanted;   // a bit for each expert that is to run now
    uint count, used;
} Routing;

#define CHOSEN_EXPERTS ((global uint *)(scratch + routing.chosen))
#define WANTED_WORDS ((global uint *)(scratch + routing.wanted))
#define IS_WANTED(expert) (WANTED_WORDS[(expert) / 32] >> (expert) % 32 & 1)
