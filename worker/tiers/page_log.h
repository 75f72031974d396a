// One tier of the KV cache: a ring of pages, in memory or in a file, with an index in memory.
//
// All the ranks of a machine write to it at once, and any of them may die or freeze at any point.
// So there is no lock, and nothing is trusted: the index only says where to look, and a page counts
// once a private copy of it matches its seal. One that is torn, overwritten, damaged or another's
// is a miss.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include <absl/functional/function_ref.h>

namespace conclave::worker {

// Thread-safe. A position counts all the bytes ever written, so the oldest pages are overwritten
// first. Writing a page again keeps it.
class PageLog {
 public:
  struct Shape {
    uint64_t ring_bytes = 0;
    uint64_t entries = 0;

    // For so many bytes of pages, most of which have at least `page_bytes`.
    static Shape For(uint64_t ring_bytes, size_t page_bytes);
    size_t table_bytes() const;
  };
  struct Name {
    uint64_t tag = 0;   // well mixed
    std::string label;  // all that the page's contents depend on
  };
  struct Entry {
    uint64_t tag = 0;
    uint64_t position = 0;  // 0 if the entry is empty
    uint64_t end = 0;       // known only to the medium
  };
  // Where the ring lies. Its methods are called from several threads.
  class Medium {
   public:
    virtual ~Medium() = default;
    virtual bool Read(uint64_t offset, std::span<std::byte> to) = 0;
    virtual bool Write(uint64_t offset, std::span<const std::byte> from) = 0;
    // For a medium that outlasts the table.
    virtual void Save(uint64_t /*index*/, Entry /*entry*/) {}
  };

  // Makes a table of zeros ready, before it is shared. `saved` gives each entry in turn.
  static void Format(std::span<std::byte> table, Shape shape,
                     absl::FunctionRef<Entry(uint64_t index)> saved);

  PageLog(std::shared_ptr<std::byte> table, Shape shape, std::unique_ptr<Medium> medium);

  // The same for all who share the table.
  uint64_t id() const;
  uint64_t ring_bytes() const { return shape_.ring_bytes; }
  // What lies before it has been overwritten.
  uint64_t oldest_position() const;

  bool Has(uint64_t tag) const { return PositionOf(tag).has_value(); }
  // Whether it is so new that writing it again would gain little.
  bool IsFresh(uint64_t tag) const;
  void ForEach(absl::FunctionRef<void(Entry)> visit) const;

  // Returns the page's position, unless the medium fails or is too small.
  std::optional<uint64_t> Write(const Name& name, std::span<const std::byte> page);
  // A page that cannot be read is forgotten.
  bool Read(const Name& name, std::span<std::byte> page);

 private:
  struct Header;
  struct SharedEntry;

  Header& header() const;
  std::span<SharedEntry> entries() const;
  // The entries in which the tag may be.
  std::span<SharedEntry> BucketOf(uint64_t tag) const;
  std::optional<uint64_t> PositionOf(uint64_t tag) const;
  void Enter(Entry entry);
  void Forget(Entry entry);
  bool ReadAt(uint64_t position, std::span<std::byte> to);
  bool WriteAt(uint64_t position, std::span<const std::byte> from);

  std::shared_ptr<std::byte> table_;
  Shape shape_;
  std::unique_ptr<Medium> medium_;
};

}  // namespace conclave::worker
