// The program's own definitions, which win over the library's.
extern int is_mode_set;
int *keeps_the_initialiser = &is_mode_set;
