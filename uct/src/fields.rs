//! Typed fields, the part of addresses, routes and greetings in which later releases add things.
//!
//! ```text
//! 0      1             3
//! | kind | length (LE) | body ... |
//! ```
//! A reader skips the kinds that it does not know, and ignores what follows the part of a body that it knows.

/// The bytes of a field before its body.
pub(crate) const HEADER: usize = 3;

/// Appends a field. The body is shorter than 64 KiB.
pub fn push(out: &mut Vec<u8>, kind: u8, body: &[u8]) {
    out.push(kind);
    out.extend((body.len() as u16).to_le_bytes());
    out.extend(body);
}

/// The kind of the field that begins `bytes` and the length of its body, once its header is there.
pub(crate) fn peek(bytes: &[u8]) -> Option<(u8, usize)> {
    bytes.first_chunk().map(|&[kind, low, high]| (kind, u16::from_le_bytes([low, high]).into()))
}

/// The kind and body of each field, or `None` if the last one runs past the end.
pub fn split(mut bytes: &[u8]) -> Option<Vec<(u8, &[u8])>> {
    let mut fields = Vec::new();
    while !bytes.is_empty() {
        let (kind, len) = peek(bytes)?;
        let (body, rest) = bytes[HEADER..].split_at_checked(len)?;
        fields.push((kind, body));
        bytes = rest;
    }
    Some(fields)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_fields_are_read() {
        let mut bytes = Vec::new();
        push(&mut bytes, 7, &[]);
        push(&mut bytes, 200, &[1; 300]);
        assert_eq!(split(&bytes), Some(vec![(7, &[][..]), (200, &[1; 300])]));
        assert!((0..bytes.len()).filter(|&len| split(&bytes[..len]).is_some()).eq([0, HEADER]));
    }
}
