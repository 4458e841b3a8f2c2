SELECT
    count(*) AS total,
    count(*) - count(checked_person.person_id) AS orphan,
    count(*) - count(death_date) AS no_date,
    count(death.person_id) - count(DISTINCT death.person_id) AS repeated_death
FROM death
LEFT JOIN checked_person ON checked_person.person_id = death.person_id
