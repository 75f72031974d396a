#pragma once

#include <cstddef>
#include <initializer_list>
#include <memory>
#include <utility>
#include <vector>

namespace conclave {

// A list that never changes, so its copies share their items.
template <typename Item>
class SharedList {
 public:
  SharedList() = default;
  SharedList(std::vector<Item> items)
      : items_(std::make_shared<const std::vector<Item>>(std::move(items))) {}
  SharedList(std::initializer_list<Item> items) : SharedList(std::vector<Item>(items)) {}

  const Item* begin() const { return items_ ? items_->data() : nullptr; }
  const Item* end() const { return begin() + size(); }
  size_t size() const { return items_ ? items_->size() : 0; }
  const Item& operator[](size_t index) const { return (*items_)[index]; }

 private:
  std::shared_ptr<const std::vector<Item>> items_;
};

}  // namespace conclave
