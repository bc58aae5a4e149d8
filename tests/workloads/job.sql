create table t(id integer primary key, name text, n integer);
with recursive c(i) as (select 1 union all select i + 1 from c where i < 200000)
insert into t select i, 'name-' || (i * 7919 % 100003), i % 1000 from c;
create index by_name on t(name);
select count(*), sum(length(a.name)) from t a join t b on a.name = b.name;
select 'done';
