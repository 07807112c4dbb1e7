//! Maui's standing reservations.

use std::collections::BTreeMap;

use jiff::{SignedDuration, civil::date, tz::TimeZone};
use pbs_crds::attributes;
use pbs_syntax::{
    Duration, ErrorCode, Refusal,
    qmgr::{Kind, Operation, Setting},
    torque_files::expand_names,
};

use super::site::Site;

const DAY: u64 = 86_400;
const DAYS: [&str; 7] = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"];
const FOR_EVER: Duration = Duration(100 * 365 * DAY);
const ACCESS_LISTS: [(&str, &str); 4] = [
    ("USERLIST", "users"),
    ("GROUPLIST", "groups"),
    ("ACCOUNTLIST", "accounts"),
    ("CLASSLIST", "queues"),
];

/// The attributes of one `SRCFG`, from all of its lines.
#[derive(Default)]
pub struct Standing {
    attributes: BTreeMap<String, String>,
    first_line: Option<usize>,
}

fn unclear(detail: impl Into<String>) -> Refusal {
    ErrorCode::IllegalValue.because(detail)
}

fn words(list: &str) -> impl Iterator<Item = &str> {
    list.split([',', ':', '|']).filter(|word| !word.is_empty())
}

fn set(attribute: &str, value: impl ToString) -> Setting {
    Setting::new(attribute, Operation::Set, value)
}

impl Standing {
    pub fn add(&mut self, line: usize, attributes: impl IntoIterator<Item = (String, String)>) {
        self.first_line.get_or_insert(line);
        for (key, value) in attributes {
            let is_list = key.ends_with("LIST");
            let known = self.attributes.entry(key).or_default();
            *known = if is_list && !known.is_empty() { format!("{known},{value}") } else { value };
        }
    }

    fn take(&mut self, key: &str) -> Option<String> {
        self.attributes.remove(key)
    }

    pub fn import(mut self, site: &mut Site, index: &str, zone: &TimeZone) {
        site.line = self.first_line.unwrap_or_default();
        let name = self.take("NAME").unwrap_or_else(|| index.to_owned());
        let access = self.access(site, index);
        let made = self.times(zone).and_then(|times| {
            let settings = [times, self.nodes(site)?, access].concat();
            let spec = attributes::edit(
                Kind::Reservation,
                &attributes::new_spec(Kind::Reservation),
                &settings,
            )?;
            site.create(Kind::Reservation, &name)?;
            site.spec(Kind::Reservation, &name).map(|place| *place = spec)
        });
        match made {
            Ok(()) => self.attributes.iter().for_each(|(key, value)| {
                site.no_equivalent(
                    &format!("SRCFG[{index}] {key}={value}"),
                    "only the users, groups, accounts and queues that it lists get in",
                )
            }),
            Err(refusal) => site.note(format!(
                "SRCFG[{index}] is LEFT OUT, so its nodes are open to all: {refusal}"
            )),
        }
    }

    fn times(&mut self, zone: &TimeZone) -> Result<Vec<Setting>, Refusal> {
        let mut time = |key: &str| {
            let text = self.take(key).or_else(|| self.take(&format!("W{key}")));
            text.map(|text| text.parse::<Duration>().map(|time| time.0)).transpose()
        };
        let (start, end) = (time("STARTTIME")?.unwrap_or(0), time("ENDTIME")?);
        let period = self.take("PERIOD").unwrap_or_else(|| "DAY".to_owned()).to_ascii_uppercase();
        let listed = self.take("DAYS").unwrap_or_default().to_ascii_lowercase();
        // It says how far ahead Maui looks, and the scheduler always looks far enough.
        self.take("DEPTH");
        // In the past, so that the result is the same whenever it is made.
        let monday = date(2024, 1, 1).at(0, 0, 0, 0);
        let (days, length): (Vec<_>, _) = match period.as_str() {
            "INFINITY" | "INFINITE" => {
                return Ok(vec![set("start", format!("{monday}Z")), set("duration", FOR_EVER)]);
            }
            "DAY" | "DAILY" if listed.is_empty() || listed.contains("all") => (DAYS.into(), DAY),
            "DAY" | "DAILY" => {
                (words(&listed).map(|day| day.get(..3).unwrap_or(day)).collect(), DAY)
            }
            // Maui's week starts on Sunday.
            "WEEK" | "WEEKLY" => (vec![DAYS[(start / DAY + 6) as usize % 7]], 7 * DAY),
            _ => return Err(unclear(format!("PERIOD={period} is not DAY, WEEK or INFINITY"))),
        };
        let end = end.filter(|end| *end > 0).unwrap_or(length);
        if start >= length || end > length {
            return Err(unclear("its times lie outside its period"));
        }
        let first = zone.to_timestamp(monday + SignedDuration::from_secs((start % DAY) as i64));
        Ok(vec![
            set("start", first.map_err(|error| unclear(error.to_string()))?),
            set("duration", Duration(if end > start { end - start } else { end + length - start })),
            set("repeat_days", days.join(",")),
            set(
                "repeat_time_zone",
                zone.iana_name().ok_or_else(|| unclear("name its zone with --time-zone"))?,
            ),
        ])
    }

    fn nodes(&mut self, site: &Site) -> Result<Vec<Setting>, Refusal> {
        let (hosts, features) =
            (self.take("HOSTLIST"), self.take("NODEFEATURES").or(self.take("FEATURES")));
        let count = self.take("TASKCOUNT").filter(|count| count != "0");
        if self
            .take("RESOURCES")
            .is_some_and(|resources| !resources.to_ascii_uppercase().starts_with("PROCS:-1"))
        {
            return Err(unclear(
                "RESOURCES takes parts of nodes, and a reservation takes whole ones",
            ));
        }
        let nodes = match (&hosts, &features) {
            (None, None) if count.is_none() => return Err(unclear("it names no nodes")),
            (None, None) => Vec::new(),
            (Some(hosts), None) if hosts.eq_ignore_ascii_case("ALL") => Vec::new(),
            (Some(hosts), None) => host_names(site, hosts)?,
            (None, Some(feature)) if words(feature).count() == 1 => vec![feature.clone()],
            _ => {
                return Err(unclear(
                    "its nodes must meet several conditions; give them one property",
                ));
            }
        };
        Ok([set("nodes", nodes.join(","))]
            .into_iter()
            .chain(count.map(|count| set("node_count", count)))
            .collect())
    }

    /// Lists that exclude or are required cannot be kept, and then no list is: nobody gets in.
    fn access(&mut self, site: &mut Site, index: &str) -> Vec<Setting> {
        let is_strict = self.attributes.iter().any(|(key, value)| {
            key != "HOSTLIST" && key.ends_with("LIST") && value.contains(['!', '*', '&', '~', '^'])
                || key == "MAXTIME" && value.contains('*')
                || key == "TIMELOGIC" && value.eq_ignore_ascii_case("AND")
        });
        let lists = ACCESS_LISTS.into_iter().filter_map(|(key, attribute)| {
            let list = self.take(key)?;
            // A sign after a name only says how gladly its jobs go there.
            let names: Vec<_> =
                words(&list).map(|name| name.trim_end_matches(['+', '-', '='])).collect();
            Some(set(attribute, names.join(",")))
        });
        let lists: Vec<_> = lists.collect();
        if is_strict {
            site.note(format!("SRCFG[{index}] admits NOBODY, because its lists exclude or require; list who may use it"));
            return Vec::new();
        }
        lists
    }
}

/// Maui takes regular expressions. Names, and ranges such as `n0[1-4]`, mean the same here.
fn host_names(site: &Site, list: &str) -> Result<Vec<String>, Refusal> {
    let mut names = Vec::new();
    for pattern in words(list) {
        for name in expand_names(pattern.trim_start_matches('^').trim_end_matches('$'))? {
            let name = attributes::object_name(Kind::Node, &name)?;
            let is_it =
                |(own, _): (&String, _)| pbs_syntax::NodeName::from(own.as_str()).answers_to(&name);
            if site.all(Kind::Node).next().is_some() && !site.all(Kind::Node).any(is_it) {
                return Err(unclear(format!("HOSTLIST has {name}, which is not one of the nodes")));
            }
            names.push(name);
        }
    }
    Some(names).filter(|names| !names.is_empty()).ok_or_else(|| unclear("it names no nodes"))
}
