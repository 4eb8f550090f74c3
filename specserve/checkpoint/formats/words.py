"""Codes of 4 or 8 bits within int32 words, the first code in the lowest bits."""

import torch


def words_for(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)


def unpack(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """[rows, words] as uint8 [rows, count]."""
    codes = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    if bits == 4:
        spread = codes.to(torch.int16)
        codes = spread.bitwise_or_(spread << 4).bitwise_and_(0x0F0F).view(torch.uint8)
    return codes[:, :count]


def pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """uint8 [rows, count] as [rows, words], padded with zeros."""
    padded = torch.nn.functional.pad(codes, (0, -codes.shape[1] % (32 // bits)))
    if bits == 4:
        padded = padded[:, 0::2] | padded[:, 1::2] << 4
    return padded.contiguous().flatten().view(torch.int32).view(len(codes), -1)
