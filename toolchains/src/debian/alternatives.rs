//! The links that packages make with `update-alternatives`, such as `cc`, `awk` and `libblas.so.3`.
//!
//! They are read from the packages' scripts. A call whose words are computed by more than plain variables is missed.

use std::collections::BTreeMap;

use forge_cache::{Entry, Root};

/// Where the link goes, and what it leads to.
type Link = (String, String);

#[derive(Debug, PartialEq)]
struct Offer {
    name: String,
    priority: i64,
    /// The main one first.
    links: Vec<Link>,
}

pub(super) fn make_links(root: &mut Root, scripts: &[String]) {
    let exists = |root: &Root, (_, target): &Link| root.follow(target.as_bytes()).is_some();
    let mut offers: Vec<_> = scripts.iter().flat_map(|script| offers_in(script)).collect();
    offers.retain(|offer| exists(root, &offer.links[0]));
    offers.sort_by_key(|offer| offer.priority);
    let best: BTreeMap<_, _> = offers.into_iter().map(|offer| (offer.name, offer.links)).collect();
    for link in best.values().flatten() {
        let (path, target) = link;
        if exists(root, link) && root.place_of(path.as_bytes()) != root.resolve(target.as_bytes()) {
            root.insert(path.as_bytes(), Entry::Link(target.as_str().into()));
        }
    }
}

fn offers_in(script: &str) -> Vec<Offer> {
    let (mut offers, mut variables) = (Vec::new(), Vec::<(String, String)>::new());
    for line in script.replace("\\\n", " ").lines() {
        let filled = |word: String| {
            variables.iter().fold(word, |word, (name, value)| {
                word.replace(&format!("${{{name}}}"), value).replace(&format!("${name}"), value)
            })
        };
        let words: Vec<_> = shlex::Shlex::new(line).map(|word| filled(word.trim_end_matches(';').to_owned())).collect();
        if let [only] = words.as_slice()
            && let Some((name, value)) = only.split_once('=').filter(|(name, _)| !name.is_empty())
        {
            variables.retain(|(other, _)| other != name);
            variables.push((name.to_owned(), value.to_owned()));
            // `$PREFIX_DIR` is not `$PREFIX` and more.
            variables.sort_by_key(|(name, _)| std::cmp::Reverse(name.len()));
        } else if words.iter().any(|word| word.ends_with("update-alternatives")) {
            offers.extend(offer_in(&words));
        }
    }
    offers
}

fn offer_in(words: &[String]) -> Option<Offer> {
    let link = |words: &[String]| match words {
        [_, path, _, target, ..] if [path, target].iter().all(|it| it.starts_with('/') && !it.contains('$')) => {
            Some((path.clone(), target.clone()))
        }
        _ => None,
    };
    let install = &words[words.iter().position(|word| word == "--install")?..];
    let followers = words.windows(4).filter(|words| words[0] == "--slave").filter_map(link);
    let links = [link(install)?].into_iter().chain(followers).collect();
    Some(Offer { name: install[2].clone(), priority: install.get(4)?.parse().unwrap_or(0), links })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_highest_priority_whose_file_exists_gets_the_links() {
        let mut root = Root::default();
        ["usr/bin/low", "opt/v1/high", "opt/v1/helper"]
            .iter()
            .for_each(|path| root.insert(path.as_bytes(), Entry::FOLDER));
        let scripts = [
            "HOME=/opt/v1\nif true; then\n  update-alternatives --quiet \\\n --install /usr/bin/cc cc \"$HOME/high\" 20 \\\n \
             --slave /usr/bin/helper helper ${HOME}/helper --slave /man man /gone; fi",
            "update-alternatives --install /usr/bin/cc cc /usr/bin/low 10\n# update-alternatives --install /x x /usr/bin/low 1",
            "update-alternatives --install /usr/bin/cc cc /gone 30\nupdate-alternatives --install /usr/bin/$tool t /usr/bin/low 1",
        ];
        make_links(&mut root, &scripts.map(String::from));
        let links = root
            .tree()
            .iter()
            .filter_map(|(path, entry)| if let Entry::Link(to) = entry { Some(format!("{path} {to}")) } else { None });
        assert_eq!(links.collect::<Vec<_>>(), ["usr/bin/cc /opt/v1/high", "usr/bin/helper /opt/v1/helper"]);
    }
}
