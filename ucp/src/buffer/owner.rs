//! Buffers whose bytes belong to a value of the user's own type.

use std::any::{Any, TypeId};
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use bytemuck::{NoUninit, Pod};
use ucs::{View, ViewMut};

use super::{Buffer, Kind};

/// An owner, and the bytes that it has lent. It is not touched until they are given back, so they stay where they are.
pub(super) struct Owner {
    /// From a box. A `Box` here would claim the lent bytes for itself whenever it moved.
    value: NonNull<dyn Any + Send>,
    start: *mut u8,
    len: usize,
    is_writable: bool,
}

// SAFETY: it owns a value that is `Send`, and the bytes go with that.
unsafe impl Send for Owner {}

impl Owner {
    fn new<O: Any + Send>(value: O, is_writable: bool, lend: impl FnOnce(&mut O) -> (*mut u8, usize)) -> Self {
        let mut value = NonNull::from(Box::leak(Box::new(value)));
        let mut owner = Self { value, start: std::ptr::dangling_mut(), len: 0, is_writable };
        // SAFETY: nothing else refers to the value. If `lend` panics, `owner` frees it.
        (owner.start, owner.len) = lend(unsafe { value.as_mut() });
        owner
    }

    pub fn is_writable(&self) -> bool {
        self.is_writable
    }

    pub fn view(&self) -> View<'_> {
        // SAFETY: the value has lent these bytes, and is neither moved nor used.
        unsafe { View::from_raw(self.start, self.len) }
    }

    pub fn view_mut(&mut self) -> Option<ViewMut<'_>> {
        // SAFETY: as in `view`. They were lent mutably, as values for which any bytes are valid.
        self.is_writable.then(|| unsafe { ViewMut::from_raw(self.start, self.len) })
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: it came from a box.
        drop(unsafe { Box::from_raw(self.value.as_ptr()) });
    }
}

/// An owner's bytes are contiguous memory like a vector's: they are not copied first, and get the same protocols.
impl Buffer {
    /// A source that any owner of plain values lends: a `Vec<f32>`, a `String`, a mapped file, an Arrow buffer.
    ///
    /// ```
    /// let buffer = ucp::Buffer::from_owner(vec![1.5f32; 4]);
    /// assert_eq!(buffer.len(), 16);
    /// assert_eq!(buffer.into_owner::<Vec<f32>>().unwrap(), [1.5; 4]);
    /// ```
    pub fn from_owner<T: NoUninit, O: AsRef<[T]> + Send + 'static>(owner: O) -> Self {
        Self::new(Kind::Owned(
            TypeId::of::<O>(),
            Owner::new(owner, false, |owner| {
                let bytes: &[u8] = bytemuck::cast_slice((*owner).as_ref());
                (bytes.as_ptr().cast_mut(), bytes.len())
            }),
        ))
    }

    /// [`from_owner`](Self::from_owner), for a destination too.
    pub fn from_owner_mut<T: Pod, O: AsMut<[T]> + Send + 'static>(owner: O) -> Self {
        Self::new(Kind::Owned(
            TypeId::of::<O>(),
            Owner::new(owner, true, |owner| {
                let bytes: &mut [u8] = bytemuck::cast_slice_mut(O::as_mut(owner));
                (bytes.as_mut_ptr(), bytes.len())
            }),
        ))
    }

    /// The owner that it was made from, if that has this type.
    pub fn into_owner<O: Any>(self) -> Result<O, Self> {
        match self.0.into_kind() {
            Kind::Owned(type_id, owner) if type_id == TypeId::of::<O>() => {
                let owner = ManuallyDrop::new(owner);
                // SAFETY: it came from a box of this type, and `owner` will not free it.
                Ok(*unsafe { Box::from_raw(owner.value.as_ptr().cast::<O>()) })
            }
            kind => Err(Self::new(kind)),
        }
    }
}

impl<T: Pod + Send> From<Box<[T]>> for Buffer {
    fn from(values: Box<[T]>) -> Self {
        Self::from_owner_mut::<T, _>(values)
    }
}

#[cfg(feature = "bytes")]
impl From<bytes::Bytes> for Buffer {
    fn from(bytes: bytes::Bytes) -> Self {
        Self::from_owner(bytes)
    }
}

/// All of its length, as with a vector.
#[cfg(feature = "bytes")]
impl From<bytes::BytesMut> for Buffer {
    fn from(bytes: bytes::BytesMut) -> Self {
        Self::from_owner_mut(bytes)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn bytes_inside_their_owner_are_written_in_place() {
        let mut buffer = Buffer::from_owner_mut([0u16; 2]);
        buffer.write(0, (&[0xFF; 3]).into()).unwrap();
        let buffer = buffer.into_owner::<[u8; 4]>().unwrap_err().into_vec().unwrap_err();
        assert_eq!(buffer.into_owner::<[u16; 2]>().unwrap(), [0xFFFF, u16::from_ne_bytes([0xFF, 0])]);
    }

    #[test]
    fn a_source_is_never_written_and_is_dropped_once() {
        let values = Arc::<[f64]>::from([1.0, 2.0]);
        let mut buffer = Buffer::from_owner(values.clone());
        assert!(buffer.view_mut().is_none() && buffer.check_writable().is_err());
        assert_eq!(buffer.view().map(|view| (view.as_ptr(), view.len())), Some((values.as_ptr().cast(), 16)));
        drop(buffer);
        assert_eq!(Arc::strong_count(&values), 1);
    }
}
