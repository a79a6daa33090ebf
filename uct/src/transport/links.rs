//! A driver's links, by number.

/// Names a link in an event from another thread, which may come after its number was reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct LinkName {
    pub number: u32,
    serial: u64,
}

/// A link's number outlives the link: it stays taken from `end` until `release`.
pub(super) struct Links<T> {
    links: Vec<Option<T>>,
    serials: Vec<u64>,
    free: Vec<u32>,
    count: usize,
}

impl<T> Default for Links<T> {
    fn default() -> Self {
        Self { links: Vec::new(), serials: Vec::new(), free: Vec::new(), count: 0 }
    }
}

impl<T> Links<T> {
    /// The name that the next `insert` gives.
    pub fn next_name(&self) -> LinkName {
        match self.free.last() {
            Some(&number) => self.name(number),
            None => LinkName { number: self.links.len() as u32, serial: 0 },
        }
    }

    pub fn insert(&mut self, link: T) -> LinkName {
        let name = self.reserve();
        self.links[name.number as usize] = Some(link);
        name
    }

    /// Takes a number for a link that is kept elsewhere, and that counts until [`end_reserved`](Self::end_reserved).
    pub fn reserve(&mut self) -> LinkName {
        let name = self.next_name();
        if self.free.pop().is_none() {
            self.links.push(None);
            self.serials.push(0);
        }
        self.count += 1;
        name
    }

    pub fn end_reserved(&mut self) {
        self.count -= 1;
    }

    pub fn name(&self, number: u32) -> LinkName {
        LinkName { number, serial: self.serials[number as usize] }
    }

    /// How many links have not ended.
    #[inline]
    pub fn count(&self) -> usize {
        self.count
    }

    #[inline]
    pub fn get(&mut self, number: u32) -> Option<&mut T> {
        self.links.get_mut(number as usize)?.as_mut()
    }

    /// Every number that has been used, with its link if it has one.
    #[inline]
    pub fn all(&self) -> &[Option<T>] {
        &self.links
    }

    pub fn by_name(&mut self, name: LinkName) -> Option<&mut T> {
        let current = self.serials.get(name.number as usize) == Some(&name.serial);
        self.get(name.number).filter(|_| current)
    }

    pub fn iter(&mut self) -> impl Iterator<Item = (u32, &mut T)> {
        (0..).zip(&mut self.links).filter_map(|(number, link)| Some((number, link.as_mut()?)))
    }

    pub fn end(&mut self, number: u32) -> Option<T> {
        self.links[number as usize].take().inspect(|_| self.count -= 1)
    }

    pub fn release(&mut self, number: u32) {
        self.serials[number as usize] += 1;
        self.free.push(number);
    }
}
