"""The kernels of tables on disk, which no other table compiles."""
