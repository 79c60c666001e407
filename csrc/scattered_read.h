// Reads many small pieces of files in one call, which takes the GIL once and not for every piece.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <tuple>

namespace tokenmill {

// Holds a file's inode number, its size, and its time of modification in nanoseconds.
using FileIdentity = std::tuple<uint64_t, int64_t, int64_t>;

// Fills equal parts of `out`, part i from offsets[i] in the file paths[files[i]]. Returns false if
// a read fails, or if a file that was read no longer has its identity.
bool read_scattered(std::span<const std::string> paths, std::span<const FileIdentity> identities,
                    std::span<const int64_t> files, std::span<const int64_t> offsets,
                    std::span<uint8_t> out);

}  // namespace tokenmill
