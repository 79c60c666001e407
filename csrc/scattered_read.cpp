#include "scattered_read.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <vector>

#include "program.h"

namespace tokenmill {
namespace {

struct Descriptor {
  int number = -1;

  ~Descriptor() {
    if (number >= 0) close(number);
  }
};

bool has_identity(const std::string& path, const FileIdentity& identity) {
  const auto nanoseconds = [](timespec time) { return time.tv_sec * 1'000'000'000 + time.tv_nsec; };
  struct stat now;
  return stat(path.c_str(), &now) == 0 &&
         identity == FileIdentity(now.st_ino, now.st_size, nanoseconds(now.st_mtim));
}

}  // namespace

bool read_scattered(std::span<const std::string> paths, std::span<const FileIdentity> identities,
                    std::span<const int64_t> files, std::span<const int64_t> offsets,
                    std::span<uint8_t> out) {
  require(paths.size() == identities.size() && !files.empty() && files.size() == offsets.size() &&
              out.size() % files.size() == 0,
          "the pieces do not fit their buffer");
  const ssize_t size = out.size() / files.size();
  std::vector<Descriptor> descriptors(paths.size());
  // The disk fetches all the pieces at once, and nothing around them.
  for (size_t i = 0; i < files.size(); ++i) {
    int& descriptor = descriptors.at(files[i]).number;
    if (descriptor < 0)
      descriptor = open(paths[files[i]].c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) return false;
    posix_fadvise(descriptor, offsets[i], size, POSIX_FADV_WILLNEED);
  }
  for (size_t i = 0; i < files.size(); ++i) {
    if (pread(descriptors[files[i]].number, &out[i * size], size, offsets[i]) != size) return false;
  }
  for (size_t file = 0; file < paths.size(); ++file) {
    if (descriptors[file].number >= 0 && !has_identity(paths[file], identities[file])) return false;
  }
  return true;
}

}  // namespace tokenmill
