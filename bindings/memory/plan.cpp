#include "devferry/plan.hpp"

#include <array>
#include <stdexcept>
#include <utility>
#include <vector>

#include "bindings/common/arguments.hpp"
#include "bindings/common/public_scope.hpp"
#include "bindings/exchange/kept_operands.hpp"

namespace devferry::python {
namespace {

struct PyPlan {
  Plan plan;
  KeptOperands operands;
};

int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  return nb::inst_ready(self) ? nb::inst_ptr<PyPlan>(self)->operands.traverse(visit, arg) : 0;
}

const std::array<PyType_Slot, 2> kSlots{
    {{Py_tp_traverse, reinterpret_cast<void*>(traverse)}, {0, nullptr}}};

/// A source is viewed too, because each run has to see the values that it has then.
Plan::Pair import_pair(nb::handle pair, std::size_t position, KeptOperands& operands) {
  // Only these, because unpacking an array of two rows would look like success.
  if (!PyTuple_Check(pair.ptr()) && !PyList_Check(pair.ptr())) {
    fail<TypeError>("expected a tuple (dst, src), not ", class_name(pair));
  }
  const nb::tuple items(pair);
  if (items.size() != 2) {
    fail<std::invalid_argument>("expected (dst, src), not ", items.size(), " items");
  }
  return {operands.add(items[0], KeptOperands::Role::Destination, position),
          operands.add(items[1], KeptOperands::Role::Source, position)};
}

Plan::Pair import_pair_at(nb::handle pair, std::size_t position, KeptOperands& operands) {
  const auto blame = [&](const auto& reason) {
    return concat("plan: pair ", position, ": ", reason);
  };
  try {
    return import_pair(pair, position, operands);
  } catch (const TypeError& error) {
    throw TypeError(blame(error.what()));
  } catch (const BufferError& error) {
    throw BufferError(blame(error.what()));
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(blame(error.what()));
  } catch (nb::python_error& error) {
    for (PyObject* kind : {PyExc_TypeError, PyExc_ValueError, PyExc_BufferError}) {
      if (!error.matches(kind)) continue;
      nb::raise_from(error, kind, "%s", blame(nb::str(error.value()).c_str()).c_str());
    }
    throw;
  }
}

Plan prepare(nb::handle pairs, Casting casting, KeptOperands& operands) {
  std::vector<Plan::Pair> arrays;
  for (const nb::handle pair : pairs)
    arrays.push_back(import_pair_at(pair, arrays.size(), operands));
  return without_gil([&] { return Plan(arrays, casting); });
}

PyPlan make_plan(nb::handle pairs, nb::handle casting) {
  KeptOperands operands;
  Plan plan = prepare(pairs, to_casting(casting), operands);
  operands.finish();
  return {std::move(plan), std::move(operands)};
}

void run_plan(PyPlan& self, nb::handle queue) {
  const std::optional<Queue> core_queue = to_queue(queue);
  self.operands.use([&] { without_gil([&] { self.plan.run(core_queue); }); });
}

}  // namespace

void bind_plan(nb::module_& module) {
  PublicScope(nb::class_<PyPlan>(module, "Plan", "Copies that `plan` has checked and prepared.",
                                 nb::type_slots(kSlots.data())))
      .def("__init__", [](PyPlan*) { fail<TypeError>("a Plan comes from devferry.plan(pairs)"); })
      .def("run", run_plan, nb::kw_only(), optional("queue"),
           "Make the copies, with the result of making them in order.\n\n"
           "With `queue=` they go in that queue. A plan can run any number of times.")
      .def("__str__", [](const PyPlan& self) { return nb::str(self.plan.explain().c_str()); });
  PublicScope(module).def(
      "plan", make_plan, required("pairs"), nb::kw_only(), casting_keyword(),
      "Check and prepare `copy(dst, src)` for each `(dst, src)` in `pairs`, and copy nothing.\n\n"
      "Each side is anything that `view` accepts, on any device, and is kept alive. `Plan.run`\n"
      "fuses the copies that do not depend on each other.");
}

}  // namespace devferry::python
