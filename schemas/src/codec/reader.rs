//! A cursor over untrusted bytes.

use super::{CodecError, Result};

pub(super) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    pub fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        let Some((taken, rest)) = self.0.split_at_checked(length) else { return Err(CodecError::Truncated) };
        self.0 = rest;
        Ok(taken)
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let Some((taken, rest)) = self.0.split_first_chunk() else { return Err(CodecError::Truncated) };
        self.0 = rest;
        Ok(*taken)
    }

    #[inline]
    pub fn flag(&mut self) -> Result<bool> {
        match self.array()? {
            [0] => Ok(false),
            [1] => Ok(true),
            _ => Err(CodecError::Malformed("a boolean is neither 0 nor 1")),
        }
    }

    #[inline]
    pub fn varint(&mut self) -> Result<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let [byte] = self.array()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(CodecError::Malformed("an integer is longer than 64 bits"))
    }

    /// Accepts a count of things that each take a byte or more only if that many bytes remain.
    #[inline]
    pub fn bounded(&self, count: u64) -> Result<usize> {
        if count <= self.0.len() as u64 { Ok(count as usize) } else { Err(CodecError::Truncated) }
    }

    pub fn finish(self) -> Result<()> {
        if self.0.is_empty() { Ok(()) } else { Err(CodecError::Malformed("bytes follow the last value")) }
    }
}

#[inline]
pub(super) fn put_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}
