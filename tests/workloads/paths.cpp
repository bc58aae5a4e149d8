/* Holds memory through each of the standard library's containers. */
#include "paths.h"
#include <array>
#include <deque>
#include <forward_list>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <queue>
#include <set>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

/* A pointer that is left over in a reused block would be a second path to some payload. */
void *operator new(size_t size)
{
	void *block = malloc(size);

	return memset(block, 0, malloc_usable_size(block));
}
void operator delete(void *block) noexcept { free(block); }
void operator delete(void *block, size_t) noexcept { free(block); }

static std::string text(int index) { return std::string(PAYLOAD, 'A' + index); }

struct Order {
	long id = 0;
	std::string note = text(0);
};

/* Its node has padding between the links and the value. */
struct alignas(16) Wide {
	std::string note = text(0);
};

struct Tree {
	std::string label = text(0);
	std::list<Tree> children;
};

namespace shop {
struct Named {
	virtual ~Named() = default;
	std::string name;
};

template <class T, unsigned long N> struct Shelf : Named {
	std::array<T, N> goods;
};

struct Catalog {
	static std::vector<std::unique_ptr<Order>> all;
};
std::vector<std::unique_ptr<Order>> Catalog::all;

FRAME std::vector<Order> &recent(int)
{
	static std::vector<Order> orders;
	return orders;
}
}

std::vector<Order> in_vector;
std::deque<Order> in_deque;
std::queue<Order> in_queue;
std::list<Order> in_list;
std::forward_list<Wide> in_forward_list;
std::map<int, Order> in_map;
std::set<std::string> in_set;
std::unordered_map<std::string, std::shared_ptr<Order>> in_hash_map;
std::unordered_set<std::string> in_hash_set;
std::vector<std::shared_ptr<Order>> in_shared;
std::optional<std::vector<std::string>> in_optional;
std::unique_ptr<shop::Named> in_derived;
std::list<Tree> in_tree;
thread_local std::vector<Order> in_thread;

static FRAME void fill()
{
	in_optional.emplace();
	in_derived = std::make_unique<shop::Shelf<Order, ITEMS>>();
	std::list<Tree> *level = &in_tree;
	for (int i = 0; i < ITEMS; i++) {
		in_vector.emplace_back();
		in_deque.emplace_back();
		in_queue.emplace();
		in_list.emplace_back();
		in_forward_list.emplace_front();
		in_map[i].id = i;
		in_set.insert(text(i));
		in_hash_map[text(i)] = std::make_shared<Order>();
		in_hash_set.insert(text(i));
		in_shared.emplace_back(new Order);
		in_optional->push_back(text(i));
		level = &level->emplace_back().children;
		in_thread.emplace_back();
		shop::Catalog::all.push_back(std::make_unique<Order>());
		shop::recent(i).emplace_back();
	}
}

int main()
{
	step();
	fill();
	step();
}
