//! The waiting jobs in order of priority, worked out only as far as a pass needs it.

use std::{cmp::Ordering, collections::BinaryHeap};

use crate::{
    pass::Pass,
    waiting::{Line, Lines, Member},
};

/// A job's turn. The greatest comes first.
#[derive(Clone, Copy)]
pub(crate) struct Turn<'a> {
    priority: f64,
    pub member: Member,
    pub line: &'a Line,
    pub party: usize,
}

impl Ord for Turn<'_> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.priority.total_cmp(&other.priority).then_with(|| other.member.cmp(&self.member))
    }
}

impl PartialOrd for Turn<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Turn<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Turn<'_> {}

impl<'a> Pass<'a> {
    pub fn turn(&self, party: usize, line: &'a Line, member: Member) -> Turn<'a> {
        let priority = self.ranking.priority(self.parties[party].standing, line, member);
        Turn { priority, member, line, party }
    }

    pub fn next_in_line(&self, turn: Turn<'a>) -> Option<Turn<'a>> {
        Some(self.turn(turn.party, turn.line, turn.line.after(turn.member)?))
    }

    fn note_protection(&mut self, party: usize, eligible_at: crate::Seconds) -> bool {
        let from = self.ranking.protected_by_age(self.parties[party].standing, eligible_at);
        if from > self.now {
            self.next_protection = self.next_protection.min(from);
        }
        from <= self.now
    }
}

pub(crate) struct Turns<'a> {
    /// The owners whose lines have not been read, each with a turn that none of them is ahead of.
    /// The best is last.
    unread: Vec<(Turn<'a>, &'a Lines)>,
    read: BinaryHeap<Turn<'a>>,
    passed_over: usize,
}

impl<'a> Turns<'a> {
    pub fn new(pass: &mut Pass<'a>) -> Self {
        let (scheduler, mut unread) = (pass.scheduler, Vec::new());
        let promises = scheduler.protections.promises.keys();
        let promised: Vec<_> =
            promises.filter_map(|job| Some(&scheduler.job(*job)?.owner)).collect();
        for (owner, lines) in &scheduler.waiting.lines {
            let (Some(party), Some(line)) = (pass.admit(owner), lines.all.first()) else {
                continue;
            };
            let ceiling = lines.ceiling.filter(|ceiling| {
                pass.now <= ceiling.until
                    && !pass.note_protection(party, ceiling.oldest)
                    && !promised.contains(&owner)
            });
            let (priority, member) = ceiling.map_or((f64::INFINITY, line.head), |ceiling| {
                (pass.parties[party].standing.with(ceiling.points), ceiling.first)
            });
            unread.push((Turn { priority, member, line, party }, lines));
        }
        unread.sort_unstable_by_key(|(best, _)| *best);
        Self { unread, read: BinaryHeap::new(), passed_over: 0 }
    }

    /// The next turn that `is_wanted`. Once that is false of a turn, it must stay so.
    pub fn pop(
        &mut self,
        pass: &mut Pass<'a>,
        is_wanted: impl Fn(&Pass<'a>, Turn<'a>) -> bool,
    ) -> Option<Turn<'a>> {
        loop {
            while let Some((best, lines)) =
                self.unread.pop_if(|(best, _)| Some(&*best) >= self.read.peek())
            {
                for line in &lines.all {
                    if best.priority.is_infinite() {
                        pass.note_protection(best.party, line.head.eligible_at);
                    }
                    if is_wanted(pass, Turn { line, member: line.head, ..best }) {
                        self.read.push(pass.turn(best.party, line, line.head));
                    }
                }
            }
            let turn = self.read.pop()?;
            if is_wanted(pass, turn) {
                return Some(turn);
            }
            // Sifting the rest all at once is far cheaper than taking them in order.
            self.passed_over += 1;
            if self.passed_over > 8 + self.read.len() / 64 {
                self.read.retain(|turn| is_wanted(pass, *turn));
                self.passed_over = 0;
            }
        }
    }

    pub fn extend(&mut self, turn: Option<Turn<'a>>) {
        self.read.extend(turn);
    }

    /// For when priorities have fallen.
    pub fn rank_anew(&mut self, pass: &Pass<'a>) {
        let anew = |turn: &Turn<'a>| pass.turn(turn.party, turn.line, turn.member);
        self.read = self.read.iter().map(anew).collect();
    }
}
