//! What the controller has said of one pod, across breaks and changes of leader. It is handed the time.

use std::time::{Duration, Instant};

use clap::ValueEnum;

use crate::api::{self, ConfirmResponse, Word, word};
use crate::duration;
use crate::hold::{Balancer, Kind, Standing};

#[derive(Debug, Default)]
pub struct Words {
    pub has_answered: bool,
    pub lag: Option<Duration>,
    /// Each with its binding's UID.
    balancers: Vec<(String, Balancer)>,
}

impl Words {
    pub fn hear(&mut self, now: Instant, answer: ConfirmResponse) {
        self.has_answered = true;
        self.lag = self.lag.max(answer.lag_ms.map(|lag| Duration::from_millis(lag).min(duration::MAX)));
        let mut older = std::mem::take(&mut self.balancers);
        for word in answer.words {
            // Of a kind that only a newer controller knows, the route stays blind.
            let Ok(kind) = Kind::from_str(&word.kind, false) else { continue };
            let same = older
                .extract_if(.., |(binding, other)| *binding == word.binding && other.name == word.name)
                .next();
            let mut standing = same.map(|(_, older)| older.standing).unwrap_or_default();
            word.update(now, &mut standing);
            self.balancers.push((word.binding, Balancer::new(kind, word.name, standing)));
        }
    }

    /// The call has broken.
    pub fn lose(&mut self, now: Instant) {
        self.balancers.iter_mut().for_each(|(_, balancer)| balancer.standing.hear(now, None));
    }

    /// Those of one binding, or for `""` of none.
    pub fn of<'a>(&'a self, binding: &'a str) -> impl Iterator<Item = Balancer> {
        self.balancers.iter().filter(move |(other, _)| other == binding).map(|(_, balancer)| balancer.clone())
    }
}

/// As the controller says it.
pub fn word(now: Instant, binding: &str, balancer: Balancer) -> Word {
    let (standing, confirmed_ms_ago) = match balancer.standing {
        Standing::Blind(_) => (word::Standing::Blind, 0),
        Standing::Routing(_) => (word::Standing::Routing, 0),
        Standing::Confirmed(at) => (word::Standing::Confirmed, api::millis(now - at)),
    };
    let (binding, kind) = (binding.into(), balancer.kind.to_string());
    Word { binding, kind, name: balancer.name, standing: standing.into(), confirmed_ms_ago }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_of_leader_neither_confirms_nor_starts_a_wait_again() {
        let (origin, mut words) = (Instant::now(), Words::default());
        let at = |second| origin + Duration::from_secs(second);
        for (second, said, lag_ms, expected) in [
            (1, Some(Standing::Routing(at(1))), Some(40_000), Standing::Routing(at(1))),
            (5, None, None, Standing::Blind(Some(at(1)))),
            (9, Some(Standing::Blind(None)), None, Standing::Blind(Some(at(1)))),
            (12, Some(Standing::Confirmed(at(11))), Some(3000), Standing::Confirmed(at(11))),
            (13, None, None, Standing::Confirmed(at(11))),
            (20, Some(Standing::Routing(at(20))), None, Standing::Confirmed(at(11))),
            (22, Some(Standing::Confirmed(at(22))), None, Standing::Confirmed(at(11))),
        ] {
            match said.map(|said| word(at(second), "b", Balancer::new(Kind::AwsAlb, "group".into(), said))) {
                Some(word) => words.hear(at(second), ConfirmResponse { words: vec![word], lag_ms }),
                None => words.lose(at(second)),
            }
            assert_eq!(
                words.of("b").map(|balancer| balancer.standing).collect::<Vec<_>>(),
                [expected],
                "{second}"
            );
            assert_eq!(words.lag, Some(Duration::from_secs(40)));
        }
    }
}
