# The conversation of the agent workload, written by a model for this project.
instructions: >-
  You are a coding agent that works in the user's repository. Read a file before you change it, and run the tests after
  a change to its logic. Make one tool call at a time. When the task is done, say in a sentence or two what you changed.
tools:
  - name: read_file
    description: Returns the text of a file.
    parameters: {type: object, properties: {path: {type: string}}, required: [path]}
  - name: write_file
    description: Replaces the whole text of a file.
    parameters: {type: object, properties: {path: {type: string}, text: {type: string}}, required: [path, text]}
  - name: edit_file
    description: Replaces one passage of a file. The old passage must occur exactly once.
    parameters:
      type: object
      properties: {path: {type: string}, old: {type: string}, new: {type: string}}
      required: [path, old, new]
  - name: run_tests
    description: Runs the tests in a file, and returns their output.
    parameters: {type: object, properties: {path: {type: string}}, required: [path]}
turns:
  - user: In shop/cart.py, rename the class Cart to Basket, and write the whole file back.
  - call: {name: read_file, arguments: {path: shop/cart.py}}
  - result: |
      from dataclasses import dataclass, field


      @dataclass
      class Item:
          name: str
          price: float
          quantity: int = 1


      @dataclass
      class Cart:
          items: list[Item] = field(default_factory=list)

          def add(self, item: Item) -> None:
              self.items.append(item)

          def remove(self, name: str) -> None:
              self.items = [item for item in self.items if item.name != name]

          def total(self, discount: float = 0.0) -> float:
              subtotal = sum(item.price * item.quantity for item in self.items)
              return subtotal * (1 - discount)


      def merge(first: Cart, second: Cart) -> Cart:
          return Cart(first.items + second.items)
  - call:
      name: write_file
      arguments:
        path: shop/cart.py
        text: |
          from dataclasses import dataclass, field


          @dataclass
          class Item:
              name: str
              price: float
              quantity: int = 1


          @dataclass
          class Basket:
              items: list[Item] = field(default_factory=list)

              def add(self, item: Item) -> None:
                  self.items.append(item)

              def remove(self, name: str) -> None:
                  self.items = [item for item in self.items if item.name != name]

              def total(self, discount: float = 0.0) -> float:
                  subtotal = sum(item.price * item.quantity for item in self.items)
                  return subtotal * (1 - discount)


          def merge(first: Basket, second: Basket) -> Basket:
              return Basket(first.items + second.items)
  - result: Wrote 27 lines to shop/cart.py.
  - answer: I renamed the class Cart to Basket in shop/cart.py, along with its uses in merge.
  - user: Now make total raise a ValueError if the discount is below 0 or above 1. The tests are in tests/test_cart.py.
  - call:
      name: edit_file
      arguments:
        path: shop/cart.py
        old: |2
                  subtotal = sum(item.price * item.quantity for item in self.items)
        new: |2
                  if not 0 <= discount <= 1:
                      raise ValueError("the discount must be from 0 to 1")
                  subtotal = sum(item.price * item.quantity for item in self.items)
  - result: Replaced 1 passage in shop/cart.py.
  - call: {name: run_tests, arguments: {path: tests/test_cart.py}}
  - result: |
      FAILED tests/test_cart.py::test_total_is_rounded_to_cents
          assert Basket([Item("tea", 3.33, 3)]).total(0.15) == 8.49
          AssertionError: assert 8.4915 == 8.49
      1 failed, 6 passed
  - call:
      name: edit_file
      arguments: {path: shop/cart.py, old: return subtotal * (1 - discount), new: "return round(subtotal * (1 - discount), 2)"}
  - result: Replaced 1 passage in shop/cart.py.
  - call: {name: run_tests, arguments: {path: tests/test_cart.py}}
  - result: 7 passed
  - answer: The method total now raises a ValueError for a discount outside 0 to 1, and it rounds to cents. All 7 tests pass.
