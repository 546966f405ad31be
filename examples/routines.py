"""Routines that send, receive and close: a pipeline that squares numbers, on the host and under jit and grad."""

import jax

from fnets.concurrency import Channel, go


def produce(first, numbers):
    for step in range(4):
        numbers.send(first + step)
    numbers.close()


def square(numbers, squares):
    for number in numbers:
        squares.send(number * number)
    squares.close()


def sum_of_squares(first):
    numbers, squares = Channel(), Channel(2)
    go(produce, first, numbers)
    go(square, numbers, squares)
    return sum(squares)


if __name__ == "__main__":
    print("on the host:", sum_of_squares(1.0))
    print("under jit:", jax.jit(sum_of_squares)(1.0))
    print("its derivative:", jax.grad(sum_of_squares)(1.0))
