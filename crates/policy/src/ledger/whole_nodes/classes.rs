//! Sorts a pool's nodes into classes of one size, and chooses the class for each exclusive part of a need.

use allot_model::{Hardware, Resources};

use crate::need::Need;

/// Machines of one model report slightly different amounts of memory, so a class spans this fraction more than its
/// least.
const MEMORY_SPREAD: u64 = 8;

/// A range of nodes. A task that takes one of them is charged for `smallest`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Class {
    pub(super) smallest: Hardware,
    pub(super) largest: Hardware,
}

impl Class {
    /// The range that covers all of these.
    fn spanning(classes: &[Self]) -> Option<Self> {
        let combine = |a: Hardware, b: Hardware, choose: fn(u64, u64) -> u64| Hardware {
            gpu: choose(a.gpu, b.gpu),
            cpu: choose(a.cpu, b.cpu),
            memory: choose(a.memory, b.memory),
        };
        classes.iter().copied().reduce(|a, b| Self {
            smallest: combine(a.smallest, b.smallest, u64::min),
            largest: combine(a.largest, b.largest, u64::max),
        })
    }
}

/// The classes of nodes with these capacities, smallest first.
pub(super) fn classes_of<'a>(capacities: impl Iterator<Item = &'a Resources>) -> Vec<Class> {
    let mut sizes = Vec::from_iter(capacities.map(Hardware::of));
    sizes.sort_unstable();
    let mut classes = Vec::<Class>::new();
    for size in sizes {
        if classes.last().is_none_or(|last| size > last.largest) {
            let memory = size.memory + size.memory / MEMORY_SPREAD;
            classes.push(Class { smallest: size, largest: Hardware { memory, ..size } });
        }
    }
    classes
}

/// A need whose exclusive parts each have a class.
pub(super) struct Sizing {
    pub(super) need: Need,
    /// The offset of each such part, with its class.
    pub(super) classes: Vec<(u32, Class)>,
}

impl Sizing {
    /// Gives each part the first of `classes` with which the need `works`.
    pub(super) fn uniform(asked: &Need, classes: &[Class], works: impl Fn(&Need) -> bool) -> Option<Self> {
        Self::new(asked, works, |works| classes.iter().copied().find(|class| works(*class)))
    }

    /// Gives each part the smallest class with which the need `works`. If no class has enough nodes, it gets the
    /// narrowest range of classes that has. Either way it gets as few GPUs as it can.
    pub(super) fn smallest(asked: &Need, classes: &[Class], works: impl Fn(&Need) -> bool) -> Option<Self> {
        Self::new(asked, works, |works| {
            let span =
                |first: usize, last: usize| Class::spanning(&classes[first..=last]).filter(|it| works(*it));
            let Some(last) = (0..classes.len()).find(|last| span(0, *last).is_some()) else {
                // A node with a faulty GPU cannot give a task all its GPUs.
                let all = Class::spanning(classes)?;
                return Some(Class { smallest: Hardware { gpu: 0, ..all.smallest }, ..all })
                    .filter(|it| works(*it));
            };
            let gpus = classes[last].smallest.gpu;
            let mut larger = classes[last..].iter().copied().take_while(|class| class.smallest.gpu == gpus);
            larger.find(|class| works(*class)).or_else(|| (0..last).rev().find_map(|first| span(first, last)))
        })
    }

    /// Sizes one part after another. `choose` is given a test of whether a class works for the present part.
    fn new(
        asked: &Need,
        works: impl Fn(&Need) -> bool,
        choose: impl Fn(&dyn Fn(Class) -> bool) -> Option<Class>,
    ) -> Option<Self> {
        let mut sizing = Self { need: asked.clone(), classes: Vec::new() };
        for part in asked.parts.iter().filter(|part| part.is_exclusive) {
            let with = |class: Class| {
                let mut request = part.request.clone();
                request.raise_to(&class.smallest.resources());
                sizing.need.clone().resized(part.offset, request, Some(class.largest))
            };
            let class =
                choose(&|class| Hardware::of(&part.request).fits_in(class.largest) && works(&with(class)))?;
            sizing.need = with(class);
            sizing.classes.push((part.offset, class));
        }
        Some(sizing)
    }
}
